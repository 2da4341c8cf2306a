//! Makes sockets inside a host's network namespace and cgroup.
//!
//! A socket keeps both for life, wherever it is used. A thread can enter a namespace, but only a whole process can
//! join a cgroup, so each host that has one gets a small process that makes sockets and passes them back.

use std::{
    fs::{self, File},
    io::{self, IoSlice, IoSliceMut, Read, Write},
    net::Shutdown,
    os::{
        fd::{AsRawFd, FromRawFd, RawFd},
        unix::net::UnixStream,
    },
    path::Path,
    sync::Mutex,
};

use nix::{
    sched::{CloneFlags, setns},
    sys::{
        socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg},
        wait::waitpid,
    },
    unistd::{ForkResult, Pid, fork},
};
use socket2::{Domain, Protocol, Socket, Type};

/// For a host with no cgroup. It waits for no other thread, which is slow on a busy machine.
pub(crate) fn make_in(namespace: &File, domain: Domain, kind: Type, protocol: i32) -> io::Result<Socket> {
    let home = File::open("/proc/thread-self/ns/net")?;
    setns(namespace, CloneFlags::CLONE_NEWNET)?;
    let made = Socket::new(domain, kind, Some(Protocol::from(protocol)));
    setns(home, CloneFlags::CLONE_NEWNET)?;
    made
}

pub(crate) struct SocketMaker {
    link: Mutex<UnixStream>,
    process: Pid,
}

impl SocketMaker {
    pub fn start(namespace: &File, cgroup: &Path) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        // SAFETY: the child takes no lock but the allocator's, which the C library resets on fork, and never returns.
        match unsafe { fork() }? {
            ForkResult::Child => {
                let failed = serve(namespace, theirs).is_err();
                // SAFETY: ends the child without running the parent's exit handlers.
                unsafe { libc::_exit(failed.into()) }
            }
            ForkResult::Parent { child } => {
                fs::write(cgroup.join("cgroup.procs"), child.to_string())?;
                Ok(Self { link: Mutex::new(ours), process: child })
            }
        }
    }

    pub fn make(&self, domain: Domain, kind: Type, protocol: i32) -> io::Result<Socket> {
        let mut link = self.link.lock().unwrap();
        link.write_all([domain.into(), kind.into(), protocol].map(i32::to_ne_bytes).as_flattened())?;
        let (mut errno, mut space) = ([0], nix::cmsg_space!(RawFd));
        let mut parts = [IoSliceMut::new(&mut errno)];
        let answer = recvmsg::<()>(link.as_raw_fd(), &mut parts, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
        match answer.cmsgs()?.next() {
            Some(ControlMessageOwned::ScmRights(fds)) => {
                // SAFETY: the descriptor has just arrived, so nothing else owns it.
                let socket = unsafe { Socket::from_raw_fd(fds[0]) };
                link.read_exact(&mut [0]).map(|()| socket)
            }
            _ => Err(io::Error::from_raw_os_error(errno[0].into())),
        }
    }
}

impl Drop for SocketMaker {
    fn drop(&mut self) {
        let _ = self.link.get_mut().map(|link| link.shutdown(Shutdown::Both));
        let _ = waitpid(self.process, None);
    }
}

fn serve(namespace: &File, mut link: UnixStream) -> io::Result<()> {
    setns(namespace, CloneFlags::CLONE_NEWNET)?;
    let fd = link.as_raw_fd();
    // An inherited copy would keep a test's socket open after the test has closed it.
    for (first, last) in [(0, fd - 1), (fd + 1, RawFd::MAX)] {
        // SAFETY: this process uses no other descriptor from here on.
        unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) };
    }
    let mut request = [[0; 4]; 3];
    loop {
        link.read_exact(request.as_flattened_mut())?;
        let [domain, kind, protocol] = request.map(i32::from_ne_bytes);
        match Socket::new(domain.into(), kind.into(), Some(Protocol::from(protocol))) {
            Ok(socket) => {
                let fds = [socket.as_raw_fd()];
                sendmsg::<()>(fd, &[IoSlice::new(&[0])], &[ControlMessage::ScmRights(&fds)], MsgFlags::empty(), None)?;
                // The second byte says that this copy is gone, so that closing the other really closes the socket.
                drop(socket);
                link.write_all(&[0])?;
            }
            Err(error) => link.write_all(&[error.raw_os_error().unwrap_or(libc::EIO) as u8])?,
        }
    }
}
