//! Loads a packet program as a TC action, which aya cannot. Kernels without TCX need that to join a `u32` filter.

use std::{
    collections::{HashMap, HashSet},
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Map, MapData},
};
use aya_obj::Object;

use super::{object::BYTECODE, sys};

/// The same code as the classifier of this name, which must be loaded, bound to the same maps.
pub fn load(ebpf: &Ebpf, name: &str) -> Result<OwnedFd> {
    let classifier = ebpf.program(name).context("the bytecode lacks a program")?.info()?;
    let mut object = Object::parse(BYTECODE)?;
    let (maps, fds) = (std::mem::take(&mut object.maps), descriptors(ebpf));
    let text: HashSet<_> = object.functions.keys().map(|(section, _)| *section).collect();
    let bound = maps.iter().filter_map(|(name, map)| Some((name.as_str(), *fds.get(name.as_str())?, map)));
    object.relocate_maps(bound, &text)?;
    object.relocate_calls(&text)?;
    let function = object.programs.get(name).and_then(|program| object.functions.get(&program.function_key()));
    let (function, btf) = function.zip(classifier.btf_id()).context("the program has no types")?;
    Ok(sys::load_action(name, &object.license, function, btf)?)
}

fn descriptors(ebpf: &Ebpf) -> HashMap<&str, i32> {
    fn data(map: &Map) -> Option<&MapData> {
        use Map::*;
        match map {
            Array(data) | ArrayOfMaps(data) | HashMap(data) | LpmTrie(data) | LruHashMap(data) | PerCpuArray(data)
            | ProgramArray(data) | RingBuf(data) | SkStorage(data) => Some(data),
            _ => None,
        }
    }
    ebpf.maps().filter_map(|(name, map)| Some((name, data(map)?.fd().as_fd().as_raw_fd()))).collect()
}
