//! Every raw system call that shunt makes: the `bpf()` commands, and one socket option.
//!
//! Each command has its own struct, a prefix of its part of `union bpf_attr`; the kernel zeroes the rest.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::{ffi::OsStrExt, net::UnixDatagram},
    },
    path::Path,
    ptr,
};

use aya_obj::generated::{bpf_attach_type, bpf_cmd, bpf_insn, bpf_prog_type};
use bytemuck::{Pod, Zeroable};

/// # Safety
/// `attr` must be the layout of `command`, and each pointer in it valid for what the kernel does with it.
unsafe fn bpf<T>(command: bpf_cmd, attr: &mut T) -> io::Result<i32> {
    // SAFETY: the caller vouches for the contents, and the size is the struct's.
    match unsafe { libc::syscall(libc::SYS_bpf, command as u32, ptr::from_mut(attr), size_of::<T>()) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

/// # Safety
/// As for [`bpf`], and `command` must return a new descriptor.
unsafe fn bpf_fd<T>(command: bpf_cmd, attr: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the command; nothing else owns the new descriptor.
    unsafe { bpf(command, attr).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

fn raw(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd().cast_unsigned()
}

fn address<T>(items: &[T]) -> u64 {
    if items.is_empty() { 0 } else { items.as_ptr() as u64 }
}

fn object_name(name: &str) -> [u8; 16] {
    std::array::from_fn(|at| name.as_bytes().get(at).copied().filter(|_| at < 15).unwrap_or(0))
}

/// A prefix of `struct bpf_map_info`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct MapInfo {
    pub kind: u32,
    pub id: u32,
    pub key_size: u32,
    pub value_size: u32,
    pub max_entries: u32,
    pub flags: u32,
    pub name: [u8; 16],
    pub offload: [u32; 6],
    pub btf_id: u32,
    pub btf_key: u32,
    pub btf_value: u32,
}

impl MapInfo {
    pub fn named(name: &str) -> Self {
        Self { name: object_name(name), ..Self::zeroed() }
    }
}

/// A prefix of `struct bpf_link_info`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct LinkInfo {
    _kind_and_id: [u32; 2],
    pub program_id: u32,
    _pad: u32,
    /// The cgroup's id; or, in the low half, the device's index. Zero once detached.
    pub target: u64,
}

/// A prefix of `struct bpf_prog_info`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct ProgramInfo {
    _kind: u32,
    pub id: u32,
    _between: [u32; 52],
    pub verified_instructions: u32,
}

/// `T` must be the info struct for the kind of object that `fd` is.
pub fn info<T: Pod>(fd: BorrowedFd) -> io::Result<T> {
    #[repr(C)]
    struct Attr(u32, u32, u64);
    let mut info = T::zeroed();
    // SAFETY: the kernel writes at most the stated size, and the zeroed pointers inside ask for nothing more.
    unsafe { bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, &mut Attr(raw(fd), size_of::<T>() as u32, &raw mut info as u64)) }?;
    Ok(info)
}

pub fn create_map(shape: &MapInfo, btf: Option<BorrowedFd>, inner: Option<BorrowedFd>) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Attr([u32; 7], [u8; 16], [u32; 4]);
    let &MapInfo { kind, key_size, value_size, max_entries, flags, name, btf_key, btf_value, .. } = shape;
    let types = btf.map_or([0; 4], |btf| [0, raw(btf), btf_key, btf_value]);
    let mut attr = Attr([kind, key_size, value_size, max_entries, flags, inner.map_or(0, raw), 0], name, types);
    // SAFETY: there are no pointers.
    unsafe { bpf_fd(bpf_cmd::BPF_MAP_CREATE, &mut attr) }
}

/// The sizes that the kernel copies for one element. A per-CPU map has a value for each possible CPU.
#[derive(Clone, Copy, Debug)]
pub struct Elements<'a> {
    fd: BorrowedFd<'a>,
    key: usize,
    value: usize,
}

#[repr(C)]
struct ElementAttr {
    fd: u64,
    key: u64,
    value: u64,
    flags: u64,
}

#[repr(C)]
#[derive(Default)]
struct BatchAttr {
    from: u64,
    next: u64,
    keys: u64,
    values: u64,
    count: u32,
    fd: u32,
}

/// Where a scan has got to: a bucket number or a key, as the kind of map likes.
#[derive(Default)]
pub struct Cursor(Option<[u64; 8]>);

impl<'a> Elements<'a> {
    /// `shape` must come from [`info`] on the same descriptor.
    pub(super) fn new(fd: BorrowedFd<'a>, shape: &MapInfo, values: usize) -> Self {
        Self { fd, key: shape.key_size as usize, value: shape.value_size as usize * values }
    }

    fn check(&self, count: usize, keys: &[u8], values: Option<&[u8]>) -> io::Result<()> {
        let fits = keys.len() == count * self.key && values.is_none_or(|values| values.len() == count * self.value);
        if fits && self.key <= size_of::<[u64; 8]>() { Ok(()) } else { Err(io::ErrorKind::InvalidInput.into()) }
    }

    pub fn lookup(&self, key: &[u8], value: &mut [u8]) -> io::Result<()> {
        self.check(1, key, Some(value))?;
        let mut attr =
            ElementAttr { fd: raw(self.fd).into(), key: address(key), value: value.as_mut_ptr() as u64, flags: 0 };
        // SAFETY: both buffers have the map's sizes.
        unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_ELEM, &mut attr) }.map(drop)
    }

    pub fn update(&self, key: &[u8], value: &[u8], flags: u32) -> io::Result<()> {
        self.check(1, key, Some(value))?;
        let mut attr =
            ElementAttr { fd: raw(self.fd).into(), key: address(key), value: address(value), flags: flags.into() };
        // SAFETY: both buffers have the map's sizes.
        unsafe { bpf(bpf_cmd::BPF_MAP_UPDATE_ELEM, &mut attr) }.map(drop)
    }

    pub fn delete(&self, key: &[u8]) -> io::Result<()> {
        self.check(1, key, None)?;
        let mut attr = ElementAttr { fd: raw(self.fd).into(), key: address(key), value: 0, flags: 0 };
        // SAFETY: the key has the map's size.
        unsafe { bpf(bpf_cmd::BPF_MAP_DELETE_ELEM, &mut attr) }.map(drop)
    }

    /// Writes the elements in order, up to the first that fails.
    pub fn update_batch(&self, count: usize, keys: &[u8], values: &[u8]) -> io::Result<()> {
        self.check(count, keys, Some(values))?;
        let (keys, values) = (address(keys), address(values));
        let mut attr = BatchAttr { keys, values, count: count as u32, fd: raw(self.fd), ..BatchAttr::default() };
        // SAFETY: both buffers hold `count` elements.
        unsafe { bpf(bpf_cmd::BPF_MAP_UPDATE_BATCH, &mut attr) }.map(drop)
    }

    /// Deletes the elements in order, up to the first that fails. Returns how many went, with that failure.
    pub fn delete_batch(&self, count: usize, keys: &[u8]) -> (usize, io::Result<()>) {
        if let Err(error) = self.check(count, keys, None) {
            return (0, Err(error));
        }
        let mut attr = BatchAttr { keys: address(keys), count: count as u32, fd: raw(self.fd), ..BatchAttr::default() };
        // SAFETY: the buffer holds `count` keys.
        let result = unsafe { bpf(bpf_cmd::BPF_MAP_DELETE_BATCH, &mut attr) }.map(drop);
        (attr.count as usize, result)
    }

    /// Reads up to `room` more elements. Returns how many, and whether they were the last.
    pub fn lookup_batch(
        &self,
        cursor: &mut Cursor,
        room: usize,
        keys: &mut [u8],
        values: &mut [u8],
    ) -> io::Result<(usize, bool)> {
        self.check(room, keys, Some(values))?;
        let mut next = [0; 8];
        let mut attr = BatchAttr {
            from: cursor.0.as_ref().map_or(0, |from| address(from)),
            next: next.as_mut_ptr() as u64,
            keys: keys.as_mut_ptr() as u64,
            values: values.as_mut_ptr() as u64,
            count: room as u32,
            fd: raw(self.fd),
        };
        // SAFETY: both buffers hold `room` elements, and both cursors are at least as long as a key.
        let result = unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_BATCH, &mut attr) };
        cursor.0 = Some(next);
        match result {
            Ok(_) => Ok((attr.count as usize, false)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok((attr.count as usize, true)),
            Err(error) => Err(error),
        }
    }
}

/// Lets the verifier treat the map's contents as constants.
pub fn freeze(map: BorrowedFd) -> io::Result<()> {
    // SAFETY: there are no pointers.
    unsafe { bpf(bpf_cmd::BPF_MAP_FREEZE, &mut raw(map)) }.map(drop)
}

#[repr(C)]
struct PathAttr(u64, u32, u32);

pub fn pin(fd: BorrowedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string that outlives the call.
    unsafe { bpf(bpf_cmd::BPF_OBJ_PIN, &mut PathAttr(path.as_ptr() as u64, raw(fd), 0)) }.map(drop)
}

pub fn open_pinned(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string that outlives the call.
    unsafe { bpf_fd(bpf_cmd::BPF_OBJ_GET, &mut PathAttr(path.as_ptr() as u64, 0, 0)) }
}

pub fn open_program(mut id: u32) -> io::Result<OwnedFd> {
    // SAFETY: there are no pointers.
    unsafe { bpf_fd(bpf_cmd::BPF_PROG_GET_FD_BY_ID, &mut id) }
}

pub fn open_btf(mut id: u32) -> io::Result<OwnedFd> {
    // SAFETY: there are no pointers.
    unsafe { bpf_fd(bpf_cmd::BPF_BTF_GET_FD_BY_ID, &mut id) }
}

/// Tries `load` quietly, and again with a log if it fails, since logging slows the verifier.
fn with_log(mut load: impl FnMut(&mut [u8]) -> io::Result<OwnedFd>) -> io::Result<OwnedFd> {
    const LINES_SHOWN: usize = 40;
    load(&mut []).or_else(|error| {
        let mut log = vec![0; 1 << 26];
        load(&mut log).map_err(|_| {
            let text = String::from_utf8_lossy(log.split(|&byte| byte == 0).next().unwrap_or_default());
            let lines: Vec<_> = text.lines().collect();
            let tail = lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n");
            io::Error::new(error.kind(), format!("{error}\n{tail}").trim_end().to_owned())
        })
    })
}

fn log_address(log: &mut [u8]) -> u64 {
    if log.is_empty() { 0 } else { log.as_mut_ptr() as u64 }
}

pub fn load_btf(btf: &[u8]) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Attr([u64; 2], [u32; 4]);
    with_log(|log| {
        let sizes = [btf.len() as u32, log.len() as u32, (!log.is_empty()).into(), 0];
        // SAFETY: both buffers come with their lengths.
        unsafe { bpf_fd(bpf_cmd::BPF_BTF_LOAD, &mut Attr([address(btf), log_address(log)], sizes)) }
    })
}

pub struct ProgramCode<'a> {
    pub name: &'a str,
    pub kind: bpf_prog_type,
    pub hook: Option<bpf_attach_type>,
    pub license: &'a std::ffi::CStr,
    pub instructions: &'a [bpf_insn],
    pub btf: BorrowedFd<'a>,
    /// The size of one record, and the records.
    pub functions: (usize, &'a [u8]),
    pub lines: (usize, &'a [u8]),
}

pub fn load_program(code: &ProgramCode) -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Attr {
        kind_and_count: [u32; 2],
        instructions_and_license: [u64; 2],
        log_level_and_size: [u32; 2],
        log: u64,
        version_and_flags: [u32; 2],
        name: [u8; 16],
        ifindex_hook_btf_and_function_size: [u32; 4],
        functions: u64,
        function_count_and_line_size: [u32; 2],
        lines: u64,
        line_count: [u32; 2],
    }
    let count = |(size, records): (usize, &[u8])| records.len().checked_div(size).unwrap_or(0) as u32;
    let hook = code.hook.map_or(0, |hook| hook as u32);
    with_log(|log| {
        let mut attr = Attr {
            kind_and_count: [code.kind as u32, code.instructions.len() as u32],
            instructions_and_license: [address(code.instructions), code.license.as_ptr() as u64],
            log_level_and_size: [(!log.is_empty()).into(), log.len() as u32],
            log: log_address(log),
            version_and_flags: [0; 2],
            name: object_name(code.name),
            ifindex_hook_btf_and_function_size: [0, hook, raw(code.btf), code.functions.0 as u32],
            functions: address(code.functions.1),
            function_count_and_line_size: [count(code.functions), code.lines.0 as u32],
            lines: address(code.lines.1),
            line_count: [count(code.lines), 0],
        };
        // SAFETY: every buffer comes with its length, and outlives the call.
        unsafe { bpf_fd(bpf_cmd::BPF_PROG_LOAD, &mut attr) }
    })
}

/// A TC program that only returns `TCX_NEXT`.
pub fn load_placeholder() -> io::Result<OwnedFd> {
    #[repr(C)]
    struct Attr([u32; 2], [u64; 2]);
    // r0 = -1; exit
    let code: [u64; 2] = [0xffff_ffff_0000_00b7, 0x95];
    let kind = bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS as u32;
    // SAFETY: the instructions come with their count, and the licence is a C string.
    unsafe { bpf_fd(bpf_cmd::BPF_PROG_LOAD, &mut Attr([kind, 2], [address(&code), c"MIT".as_ptr() as u64])) }
}

/// `target` is a cgroup's descriptor or a device's index.
pub fn create_link(program: BorrowedFd, target: u32, hook: bpf_attach_type, flags: u32) -> io::Result<OwnedFd> {
    // SAFETY: there are no pointers.
    unsafe { bpf_fd(bpf_cmd::BPF_LINK_CREATE, &mut [raw(program), target, hook as u32, flags]) }
}

/// Swaps a link's program with no gap.
pub fn update_link(link: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    // SAFETY: there are no pointers.
    unsafe { bpf(bpf_cmd::BPF_LINK_UPDATE, &mut [raw(link), raw(program)]) }.map(drop)
}

/// Detaches now; removing the pin alone would do so only some time later.
pub fn detach_link(link: BorrowedFd) -> io::Result<()> {
    // SAFETY: there are no pointers.
    unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, &mut raw(link)) }.map(drop)
}

/// What a TC program made of a packet.
pub struct TestRun {
    pub verdict: i32,
    pub packet: Vec<u8>,
    pub nanos: u32,
}

/// Runs a TC program on an Ethernet frame. `context` is empty, or a prefix of `struct __sk_buff`.
pub fn test_run(program: BorrowedFd, frame: &[u8], context: &[u8], flags: u32) -> io::Result<TestRun> {
    #[repr(C)]
    struct Attr {
        program: u32,
        verdict: i32,
        sizes: [u32; 2],
        buffers: [u64; 2],
        repeat: u32,
        nanos: u32,
        context_sizes: [u32; 2],
        contexts: [u64; 2],
        flags_and_cpu: [u32; 2],
    }
    let mut packet = vec![0; frame.len() + 256];
    let mut attr = Attr {
        program: raw(program),
        verdict: 0,
        sizes: [frame.len() as u32, packet.len() as u32],
        buffers: [address(frame), packet.as_mut_ptr() as u64],
        repeat: 1,
        nanos: 0,
        context_sizes: [context.len() as u32, 0],
        contexts: [address(context), 0],
        flags_and_cpu: [flags, 0],
    };
    // SAFETY: every buffer comes with its length.
    unsafe { bpf(bpf_cmd::BPF_PROG_TEST_RUN, &mut attr) }?;
    packet.truncate(attr.sizes[1] as usize);
    Ok(TestRun { verdict: attr.verdict, packet, nanos: attr.nanos })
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
