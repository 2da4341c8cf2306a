//! The programs, bound to their maps. The kernel verifies each when it is first needed.

use std::{
    collections::HashMap,
    fs::File,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::Path,
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
    thread,
};

use anyhow::{Context, Result, anyhow, bail};
use aya::{
    Ebpf,
    programs::{
        self as kind, CgroupAttachMode, LinkOrder, ProgramInfo, TcAttachType, links::FdLink, tc::TcAttachOptions,
    },
};
use shunt_common::flow::Side;

use super::{
    action,
    object::{self, Constants},
    sys,
};

macro_rules! programs {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Program {
            $($(#[$doc])* $variant,)*
        }

        impl Program {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

programs! {
    Connect4 = "shunt_connect4",
    Connect6 = "shunt_connect6",
    SendMsg4 = "shunt_sendmsg4",
    SendMsg6 = "shunt_sendmsg6",
    RecvMsg4 = "shunt_recvmsg4",
    RecvMsg6 = "shunt_recvmsg6",
    PeerName4 = "shunt_peername4",
    PeerName6 = "shunt_peername6",
    Release = "shunt_release",
    /// Sees how a TCP connection opens and closes.
    Tcp = "shunt_tcp",
    Ingress = "shunt_ingress",
    Egress = "shunt_egress",
    IngressL3 = "shunt_in_l3",
    EgressL3 = "shunt_out_l3",
    Xdp = "shunt_xdp",
    /// Removes expired flows when the agent runs it.
    Expire = "shunt_expire",
    /// These two do nothing but hold a place on a hook.
    HoldOld = "shunt_hold_old",
    HoldNew = "shunt_hold_new",
    MigrateIngress = "shunt_mig_in",
    MigrateEgress = "shunt_mig_out",
    MigrateIngressL3 = "shunt_mig_in3",
    MigrateEgressL3 = "shunt_mig_out3",
    /// Brings one flow over from layout 1 when the agent runs it.
    Import = "shunt_import",
}

impl Program {
    /// Those that undo a translation come first, so that nothing is translated before it can be hidden.
    pub const SOCKET_HOOKS: [Self; 10] = [
        Self::Release,
        Self::Tcp,
        Self::PeerName4,
        Self::PeerName6,
        Self::RecvMsg4,
        Self::RecvMsg6,
        Self::SendMsg4,
        Self::SendMsg6,
        Self::Connect4,
        Self::Connect6,
    ];
    /// In the order of [`shunt_common::layout1::PROGRAMS_PER_LAYOUT`].
    pub const PACKET_PROGRAMS: [Self; 4] = [Self::Ingress, Self::Egress, Self::IngressL3, Self::EgressL3];
    /// What stands in for each of those during an upgrade.
    pub const MIGRATING: [Self; 4] =
        [Self::MigrateIngress, Self::MigrateEgress, Self::MigrateIngressL3, Self::MigrateEgressL3];
}

/// How the kernel is to run a packet program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// From TCX, or as a `bpf` filter.
    Classifier,
    /// As another kind of filter's action.
    Action,
}

/// A program that the kernel has accepted, with its id; or why it has not.
type Verified = OnceLock<Result<(OwnedFd, u32), String>>;

pub struct Programs {
    ebpf: Mutex<Ebpf>,
    verified: HashMap<(Program, Role), Verified>,
}

impl Programs {
    /// Makes the maps that `folder` lacks. `layout1` has the maps of a datapath that is to be upgraded.
    pub fn load(folder: &Path, layout1: Option<&Path>, constants: Constants) -> Result<Self> {
        std::fs::create_dir_all(folder)?;
        let ebpf = Mutex::new(object::load(folder, layout1, constants)?);
        let keys = Program::ALL.iter().flat_map(|&program| [(program, Role::Classifier), (program, Role::Action)]);
        Ok(Self { ebpf, verified: keys.map(|key| (key, OnceLock::new())).collect() })
    }

    fn ebpf(&self) -> MutexGuard<'_, Ebpf> {
        self.ebpf.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Has the kernel verify these side by side.
    pub fn verify(&self, programs: &[Program]) -> Result<()> {
        let mut ebpf = self.ebpf();
        thread::scope(|scope| {
            for (name, code) in ebpf.programs_mut() {
                if let Some(&program) = programs.iter().find(|program| program.name() == name) {
                    let verified = &self.verified[&(program, Role::Classifier)];
                    scope.spawn(move || verified.get_or_init(|| verify(code).map_err(describe)).is_ok());
                }
            }
        });
        drop(ebpf);
        programs.iter().try_for_each(|&program| self.get(program).map(drop))
    }

    fn verified(&self, program: Program, role: Role) -> Result<&(OwnedFd, u32)> {
        let (name, verified) = (program.name(), &self.verified[&(program, role)]);
        if verified.get().is_none() {
            if role == Role::Action {
                self.get(program)?;
            }
            let mut ebpf = self.ebpf();
            let mut load = || match role {
                Role::Classifier => verify(ebpf.program_mut(name).context("the bytecode lacks it")?),
                Role::Action => action::load(&ebpf, name).and_then(with_id),
            };
            verified.get_or_init(|| load().map_err(describe));
        }
        verified.wait().as_ref().map_err(|error| anyhow!("the kernel refused the program {name}: {error}"))
    }

    pub fn get(&self, program: Program) -> Result<BorrowedFd<'_>> {
        self.get_as(program, Role::Classifier)
    }

    pub fn get_as(&self, program: Program, role: Role) -> Result<BorrowedFd<'_>> {
        Ok(self.verified(program, role)?.0.as_fd())
    }

    pub fn id(&self, program: Program, role: Role) -> Result<u32> {
        Ok(self.verified(program, role)?.1)
    }

    pub fn info(&self, program: Program) -> Result<ProgramInfo> {
        self.get(program)?;
        Ok(self.ebpf().program(program.name()).context("the bytecode lacks a program")?.info()?)
    }

    /// The link lasts until it is dropped, unless it is pinned.
    pub fn link_to_cgroup(&self, program: Program, cgroup: &File) -> Result<FdLink> {
        self.get(program)?;
        // A link never excludes other programs, and takes no flag to say so.
        let mode = CgroupAttachMode::Single;
        Ok(match self.ebpf().program_mut(program.name()) {
            Some(kind::Program::CgroupSockAddr(hook)) => {
                hook.attach(cgroup, mode).and_then(|id| hook.take_link(id))?.try_into()?
            }
            Some(kind::Program::CgroupSock(hook)) => {
                hook.attach(cgroup, mode).and_then(|id| hook.take_link(id))?.try_into()?
            }
            Some(kind::Program::SockOps(hook)) => {
                hook.attach(cgroup, mode).and_then(|id| hook.take_link(id))?.try_into()?
            }
            _ => bail!("{} is not a socket hook", program.name()),
        })
    }

    /// In the driver's own mode. The kernel refuses if the device has another XDP program.
    pub fn link_to_driver(&self, ifindex: u32) -> Result<FdLink> {
        self.get(Program::Xdp)?;
        let mut ebpf = self.ebpf();
        let program: &mut kind::Xdp =
            ebpf.program_mut(Program::Xdp.name()).context("the bytecode lacks it")?.try_into()?;
        let id = program.attach_to_if_index(ifindex, kind::XdpMode::Driver)?;
        Ok(program.take_link(id)?.try_into()?)
    }

    /// A TCX link, ahead of all others.
    pub fn link_to_device(&self, program: Program, device: &str, side: Side) -> Result<FdLink> {
        self.get(program)?;
        let mut ebpf = self.ebpf();
        let Some(kind::Program::SchedClassifier(classifier)) = ebpf.program_mut(program.name()) else {
            bail!("{} is not a packet program", program.name())
        };
        let hook = if side == Side::INGRESS { TcAttachType::Ingress } else { TcAttachType::Egress };
        let id = classifier.attach_with_options(device, hook, TcAttachOptions::TcxOrder(LinkOrder::first()))?;
        Ok(classifier.take_link(id)?.try_into()?)
    }
}

fn verify(code: &mut kind::Program) -> Result<(OwnedFd, u32)> {
    match code {
        kind::Program::SchedClassifier(program) => program.load(),
        kind::Program::CgroupSockAddr(program) => program.load(),
        kind::Program::CgroupSock(program) => program.load(),
        kind::Program::SockOps(program) => program.load(),
        kind::Program::Xdp(program) => program.load(),
        _ => bail!("it is of an unknown kind"),
    }?;
    Ok((code.fd()?.as_fd().try_clone_to_owned()?, code.info()?.id()))
}

fn with_id(fd: OwnedFd) -> Result<(OwnedFd, u32)> {
    let id = sys::program_id(fd.as_fd())?;
    Ok((fd, id))
}

/// The verifier's log can run to megabytes, and says what is wrong at its end.
fn describe(error: anyhow::Error) -> String {
    const LINES_SHOWN: usize = 40;
    let text = format!("{error:#}");
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n")
}
