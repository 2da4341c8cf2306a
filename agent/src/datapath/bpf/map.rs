//! A typed BPF map, with the batch operations that aya lacks.

use std::{
    io::{self, ErrorKind},
    marker::PhantomData,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use aya_obj::generated::{BPF_ANY, BPF_NOEXIST};
use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};

use super::sys::{self, Cursor, Elements, MapInfo};

const SCAN_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub struct Map<K, V> {
    fd: OwnedFd,
    shape: MapInfo,
    types: PhantomData<fn(K, V)>,
}

impl<K: Pod, V: Pod> Map<K, V> {
    pub fn new(fd: OwnedFd) -> Result<Self> {
        let shape: MapInfo = sys::info(fd.as_fd())?;
        let sizes = (shape.key_size as usize, shape.value_size as usize);
        ensure!(
            sizes == (size_of::<K>(), size_of::<V>()),
            "its keys and values are not the size that this release uses"
        );
        Ok(Self { fd, shape, types: PhantomData })
    }

    pub fn open(path: &Path) -> Result<Self> {
        sys::open_pinned(path)
            .map_err(Into::into)
            .and_then(Self::new)
            .with_context(|| format!("cannot open the map {}", path.display()))
    }

    pub fn shape(&self) -> &MapInfo {
        &self.shape
    }

    fn elements(&self) -> Elements<'_> {
        Elements::new(self.fd.as_fd(), &self.shape, 1)
    }

    pub fn get(&self, key: &K) -> io::Result<Option<V>> {
        let mut value = V::zeroed();
        let found = tolerate(ErrorKind::NotFound, self.elements().lookup(bytes_of(key), bytes_of_mut(&mut value)))?;
        Ok(found.then_some(value))
    }

    /// The value of each CPU, in a per-CPU map.
    pub fn get_per_cpu(&self, key: &K) -> io::Result<Vec<V>> {
        let mut values = vec![V::zeroed(); aya::util::nr_cpus().map_err(|(_, error)| error)?];
        Elements::new(self.fd.as_fd(), &self.shape, values.len()).lookup(bytes_of(key), cast_slice_mut(&mut values))?;
        Ok(values)
    }

    pub fn put(&self, key: &K, value: &V) -> io::Result<()> {
        self.elements().update(bytes_of(key), bytes_of(value), BPF_ANY)
    }

    /// Returns whether the key was absent.
    pub fn put_new(&self, key: &K, value: &V) -> io::Result<bool> {
        tolerate(ErrorKind::AlreadyExists, self.elements().update(bytes_of(key), bytes_of(value), BPF_NOEXIST))
    }

    pub fn put_all(&self, keys: &[K], values: &[V]) -> io::Result<()> {
        if keys.is_empty() {
            Ok(())
        } else {
            self.elements().update_batch(keys.len(), cast_slice(keys), cast_slice(values))
        }
    }

    /// Returns whether the key was there.
    pub fn delete(&self, key: &K) -> io::Result<bool> {
        tolerate(ErrorKind::NotFound, self.elements().delete(bytes_of(key)))
    }

    /// Keys that are not there are skipped.
    pub fn delete_all(&self, mut keys: &[K]) -> io::Result<()> {
        while !keys.is_empty() {
            let (deleted, result) = self.elements().delete_batch(keys.len(), cast_slice(keys));
            let missing = !tolerate(ErrorKind::NotFound, result)?;
            keys = keys.get(deleted + usize::from(missing)..).unwrap_or_default();
        }
        Ok(())
    }

    /// Shows `visit` every entry, a batch at a time.
    pub fn scan_batches(&self, mut visit: impl FnMut(&[K], &[V]) -> io::Result<()>) -> io::Result<()> {
        let room = SCAN_BYTES / (size_of::<K>() + size_of::<V>());
        let (mut keys, mut values) = (vec![K::zeroed(); room], vec![V::zeroed(); room]);
        let mut cursor = Cursor::default();
        loop {
            let (count, is_last) = self.elements().lookup_batch(
                &mut cursor,
                room,
                cast_slice_mut(&mut keys),
                cast_slice_mut(&mut values),
            )?;
            visit(&keys[..count], &values[..count])?;
            if is_last {
                return Ok(());
            }
        }
    }

    pub fn scan(&self, mut visit: impl FnMut(&K, &V)) -> io::Result<()> {
        self.scan_batches(|keys, values| {
            keys.iter().zip(values).for_each(|(key, value)| visit(key, value));
            Ok(())
        })
    }

    pub fn entries(&self) -> io::Result<Vec<(K, V)>> {
        let mut entries = Vec::new();
        self.scan(|key, value| entries.push((*key, *value)))?;
        Ok(entries)
    }

    pub fn count(&self) -> io::Result<usize> {
        let mut count = 0;
        self.scan(|_, _| count += 1)?;
        Ok(count)
    }
}

impl<K, V> AsFd for Map<K, V> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// Turns the error `expected` into `false`.
fn tolerate(expected: ErrorKind, result: io::Result<()>) -> io::Result<bool> {
    match result {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == expected => Ok(false),
        Err(error) => Err(error),
    }
}
