//! The system calls that aya 0.14 does not make: batches, a map like another, the handling of a pinned link, TC
//! actions, a program's types, test runs with flags, and one socket option.

use std::{
    ffi::{CStr, CString},
    io, mem,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::{ffi::OsStrExt, net::UnixDatagram},
    },
    path::Path,
};

use aya_obj::{
    Function,
    generated::{
        bpf_attr, bpf_btf_info, bpf_cmd, bpf_func_info, bpf_link_info, bpf_map_info, bpf_prog_info, bpf_prog_type,
    },
};
use bytemuck::Pod;

fn blank() -> bpf_attr {
    // SAFETY: it holds only integers.
    unsafe { mem::zeroed() }
}

/// # Safety
/// Each pointer in `attr` must be valid for what `command` does with it.
unsafe fn bpf(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<i32> {
    // SAFETY: the caller vouches for the contents, and the size is the union's.
    match unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut *attr, size_of::<bpf_attr>()) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

/// # Safety
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn bpf_fd(command: bpf_cmd, attr: &mut bpf_attr) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the command; nothing else owns the new descriptor.
    unsafe { bpf(command, attr).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

pub fn raw(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd().cast_unsigned()
}

fn address<T>(items: &[T]) -> u64 {
    if items.is_empty() { 0 } else { items.as_ptr() as u64 }
}

/// Returns how many elements the kernel dealt with, and why it stopped.
///
/// # Safety
/// `keys` and `values` must hold `count` of the map's, and each cursor must be null or as long as a key.
unsafe fn batch(command: bpf_cmd, map: BorrowedFd, count: usize, pointers: [u64; 4]) -> (usize, io::Result<()>) {
    let mut attr = blank();
    (attr.batch.map_fd, attr.batch.count) = (raw(map), count as u32);
    [attr.batch.keys, attr.batch.values, attr.batch.in_batch, attr.batch.out_batch] = pointers;
    // SAFETY: the caller vouches for the pointers, and `batch` is the member that was set.
    unsafe {
        let result = bpf(command, &mut attr).map(drop);
        (attr.batch.count as usize, result)
    }
}

/// Writes the elements in order, up to the first that fails.
///
/// # Safety
/// `K` and `V` must have the sizes of the map's keys and values.
pub unsafe fn update_batch<K: Pod, V: Pod>(map: BorrowedFd, keys: &[K], values: &[V]) -> io::Result<()> {
    let count = keys.len().min(values.len());
    // SAFETY: both buffers hold `count` elements.
    unsafe { batch(bpf_cmd::BPF_MAP_UPDATE_BATCH, map, count, [address(keys), address(values), 0, 0]) }.1
}

/// Deletes the elements in order, up to the first that fails. Returns how many went, with that failure.
///
/// # Safety
/// As for [`update_batch`].
pub unsafe fn delete_batch<K: Pod>(map: BorrowedFd, keys: &[K]) -> (usize, io::Result<()>) {
    // SAFETY: the buffer holds that many keys.
    unsafe { batch(bpf_cmd::BPF_MAP_DELETE_BATCH, map, keys.len(), [address(keys), 0, 0, 0]) }
}

/// Where a scan has got to: a bucket number or a key, as the kind of map likes.
#[derive(Default)]
pub struct Cursor(Option<[u64; 8]>);

/// Reads more elements. Returns how many, and whether they were the last.
///
/// # Safety
/// As for [`update_batch`].
pub unsafe fn lookup_batch<K: Pod, V: Pod>(
    map: BorrowedFd,
    cursor: &mut Cursor,
    keys: &mut [K],
    values: &mut [V],
) -> io::Result<(usize, bool)> {
    const { assert!(size_of::<K>() <= size_of::<[u64; 8]>()) };
    let (mut next, from) = ([0; 8], cursor.0.as_ref().map_or(0, |from| address(from)));
    let pointers = [keys.as_mut_ptr() as u64, values.as_mut_ptr() as u64, from, next.as_mut_ptr() as u64];
    // SAFETY: both buffers hold that many elements, and both cursors are at least as long as a key.
    let (count, result) = unsafe { batch(bpf_cmd::BPF_MAP_LOOKUP_BATCH, map, keys.len().min(values.len()), pointers) };
    cursor.0 = Some(next);
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok((count, true)),
        result => result.map(|()| (count, false)),
    }
}

/// aya's pinned link shows neither its descriptor nor its target.
pub fn open_link(pin: &Path) -> io::Result<OwnedFd> {
    let (path, mut attr) = (CString::new(pin.as_os_str().as_bytes())?, blank());
    attr.__bindgen_anon_4.pathname = path.as_ptr() as u64;
    // SAFETY: the path is a C string that outlives the call.
    unsafe { bpf_fd(bpf_cmd::BPF_OBJ_GET, &mut attr) }
}

pub struct LinkInfo {
    pub program_id: u32,
    /// A cgroup's id, or a device's index. Zero once detached.
    pub target: u64,
}

/// # Safety
/// `T` must be one of the kernel's info structs, which hold only integers.
unsafe fn info<T>(fd: BorrowedFd) -> io::Result<T> {
    // SAFETY: zeros are a valid `T`, and hold no pointer.
    unsafe { fill_info(fd, |_| {}) }
}

/// # Safety
/// As for [`info`], and each pointer that `prepare` sets must be valid for the length beside it.
unsafe fn fill_info<T>(fd: BorrowedFd, prepare: impl FnOnce(&mut T)) -> io::Result<T> {
    // SAFETY: zeros are a valid `T`, and the kernel writes at most the stated sizes.
    unsafe {
        let (mut info, mut attr) = (mem::zeroed::<T>(), blank());
        prepare(&mut info);
        (attr.info.bpf_fd, attr.info.info_len, attr.info.info) = (raw(fd), size_of::<T>() as u32, &raw mut info as u64);
        bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut attr).map(|_| info)
    }
}

/// The BTF that a program was loaded with, and the id of its main function there.
pub fn program_types(program: BorrowedFd) -> io::Result<(Vec<u8>, u32)> {
    let mut main = bpf_func_info { insn_off: 0, type_id: 0 };
    // SAFETY: it is an info struct, and the buffer holds one record.
    let program = unsafe {
        fill_info(program, |info: &mut bpf_prog_info| {
            (info.func_info, info.nr_func_info) = (&raw mut main as u64, 1);
            info.func_info_rec_size = size_of::<bpf_func_info>() as u32;
        })
    }?;
    let btf = open_btf(program.btf_id)?;
    // SAFETY: it is an info struct.
    let size = unsafe { info::<bpf_btf_info>(btf.as_fd()) }?.btf_size;
    let mut types = vec![0; size as usize];
    // SAFETY: it is an info struct, and the buffer comes with its length.
    unsafe {
        fill_info(btf.as_fd(), |info: &mut bpf_btf_info| (info.btf, info.btf_size) = (types.as_mut_ptr() as u64, size))
    }?;
    Ok((types, main.type_id))
}

pub fn program_id(program: BorrowedFd) -> io::Result<u32> {
    // SAFETY: it is an info struct.
    unsafe { info::<bpf_prog_info>(program) }.map(|info| info.id)
}

fn open_btf(id: u32) -> io::Result<OwnedFd> {
    let mut attr = blank();
    attr.__bindgen_anon_6.__bindgen_anon_1.btf_id = id;
    // SAFETY: there are no pointers.
    unsafe { bpf_fd(bpf_cmd::BPF_BTF_GET_FD_BY_ID, &mut attr) }
}

/// The types that a map was made with.
pub fn btf_of(map: BorrowedFd) -> io::Result<OwnedFd> {
    // SAFETY: it is an info struct.
    open_btf(unsafe { info::<bpf_map_info>(map) }?.btf_id)
}

/// An empty map that differs from `map` only in its capacity. It has types if `map` has: Linux 6.1 lets a map into a
/// slot only if it agrees with the outer map's template in that too.
pub fn create_like(map: BorrowedFd, capacity: u32) -> io::Result<OwnedFd> {
    // SAFETY: it is an info struct.
    let (old, mut attr) = (unsafe { info::<bpf_map_info>(map) }?, blank());
    let btf = (old.btf_id != 0).then(|| open_btf(old.btf_id)).transpose()?;
    // SAFETY: it holds only integers.
    let new = unsafe { &mut attr.__bindgen_anon_1 };
    (new.map_type, new.map_flags, new.map_name) = (old.type_, old.map_flags, old.name);
    (new.key_size, new.value_size, new.max_entries) = (old.key_size, old.value_size, capacity);
    (new.btf_key_type_id, new.btf_value_type_id) = (old.btf_key_type_id, old.btf_value_type_id);
    new.btf_fd = btf.as_ref().map_or(0, |btf| raw(btf.as_fd()));
    // SAFETY: there are no pointers.
    unsafe { bpf_fd(bpf_cmd::BPF_MAP_CREATE, &mut attr) }
}

/// aya can only search all of the machine's programs for it.
pub fn open_program(id: u32) -> io::Result<OwnedFd> {
    let mut attr = blank();
    attr.__bindgen_anon_6.__bindgen_anon_1.prog_id = id;
    // SAFETY: there are no pointers.
    unsafe { bpf_fd(bpf_cmd::BPF_PROG_GET_FD_BY_ID, &mut attr) }
}

pub fn link_info(link: BorrowedFd, is_device: bool) -> io::Result<LinkInfo> {
    // SAFETY: it is an info struct, and every member of its union is integers.
    unsafe {
        let info: bpf_link_info = info(link)?;
        let kind = info.__bindgen_anon_1;
        let target = if is_device { kind.tcx.ifindex.into() } else { kind.cgroup.cgroup_id };
        Ok(LinkInfo { program_id: info.prog_id, target })
    }
}

/// Swaps a link's program with no gap.
pub fn update_link(link: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    let mut attr = blank();
    (attr.link_update.link_fd, attr.link_update.__bindgen_anon_1.new_prog_fd) = (raw(link), raw(program));
    // SAFETY: there are no pointers.
    unsafe { bpf(bpf_cmd::BPF_LINK_UPDATE, &mut attr) }.map(drop)
}

/// Detaches now; removing the pin alone would do so only some time later.
pub fn detach_link(link: BorrowedFd) -> io::Result<()> {
    let mut attr = blank();
    attr.link_detach.link_fd = raw(link);
    // SAFETY: there are no pointers.
    unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, &mut attr) }.map(drop)
}

/// Loads relocated code as a TC action, with the types that are already in the kernel under `btf_id`.
pub fn load_action(name: &str, license: &CStr, function: &Function, btf_id: u32) -> io::Result<OwnedFd> {
    let btf = open_btf(btf_id)?;
    let (functions, mut attr) = (function.func_info.func_info_bytes(), blank());
    // SAFETY: it holds only integers.
    let load = unsafe { &mut attr.__bindgen_anon_3 };
    (load.prog_type, load.license) = (bpf_prog_type::BPF_PROG_TYPE_SCHED_ACT as u32, license.as_ptr() as u64);
    (load.insns, load.insn_cnt) = (address(&function.instructions), function.instructions.len() as u32);
    (load.prog_btf_fd, load.func_info) = (btf.as_raw_fd().cast_unsigned(), address(&functions));
    (load.func_info_cnt, load.func_info_rec_size) =
        (function.func_info.len() as u32, function.func_info_rec_size as u32);
    load.prog_name.iter_mut().zip(name.bytes().take(15)).for_each(|(place, byte)| *place = byte as _);
    // SAFETY: every buffer comes with its length, and outlives the call.
    unsafe { bpf_fd(bpf_cmd::BPF_PROG_LOAD, &mut attr) }
}

/// What a TC program made of a packet.
pub struct TestRun {
    pub verdict: i32,
    pub packet: Vec<u8>,
    pub nanos: u32,
}

/// Runs a TC program on an Ethernet frame. `context` is empty, or a prefix of `struct __sk_buff`.
pub fn test_run(program: BorrowedFd, frame: &[u8], context: &[u8], flags: u32) -> io::Result<TestRun> {
    let (mut packet, mut attr) = (vec![0; frame.len() + 256], blank());
    // SAFETY: it holds only integers.
    let test = unsafe { &mut attr.test };
    (test.prog_fd, test.repeat, test.flags) = (raw(program), 1, flags);
    (test.data_in, test.data_size_in) = (address(frame), frame.len() as u32);
    (test.data_out, test.data_size_out) = (packet.as_mut_ptr() as u64, packet.len() as u32);
    (test.ctx_in, test.ctx_size_in) = (address(context), context.len() as u32);
    // SAFETY: every buffer comes with its length, and `test` is the member that was set.
    let test = unsafe { bpf(bpf_cmd::BPF_PROG_TEST_RUN, &mut attr).map(|_| attr.test) }?;
    packet.truncate(test.data_size_out as usize);
    Ok(TestRun { verdict: test.retval.cast_signed(), packet, nanos: test.duration })
}

/// What `bpf_get_netns_cookie` says in this thread's network namespace.
pub fn netns_cookie() -> io::Result<u64> {
    let socket = UnixDatagram::unbound()?;
    let (mut cookie, mut size) = (0_u64, size_of::<u64>() as libc::socklen_t);
    // SAFETY: the buffer comes with its size.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_NETNS_COOKIE,
            (&raw mut cookie).cast(),
            &mut size,
        )
    };
    if result == 0 { Ok(cookie) } else { Err(io::Error::last_os_error()) }
}
