//! The TC programs. For most flows they only choose a backend, and netfilter translates. For DSR and
//! `--routing direct` they carry the flow themselves, past the stack.
//!
//! `pipeline` and `slow_path` take each packet through these stages, which `stages` makes callable.
//! A stage imports only earlier ones, and what they share.
//!
//! | Stage | Makes |
//! |---|---|
//! | `parse`, `decapsulate`, `fragments` | The `Packet` |
//! | `track`, `handshake`, `review` | Its `Flow`, if shunt's conntrack has one that may go on |
//! | `choose` | Otherwise its backend, and its `Way` there |
//! | `delegate` | For a flow that netfilter is to translate or judge, the packet's priority. That is all for most |
//! | `admit` | For any other, a new `Flow` |
//! | `forward` | The `Forwarding`: where this packet goes |
//! | `rewrite`, `send` | The `Verdict` |
//! | `shortcut` | A record of all that, by which the next packets go from `track` straight to their verdict |
//! | `reject` | The answer to a packet that a stage has stopped |
//!
//! `learn` makes such records of what the stack does to a busy flow, whose packets then skip all stages but `parse`.
//! `cache` holds both kinds. `progress` follows the TCP connections that the kernel's conntrack then cannot.
//!
//! `leave` sees what comes out of the stack. `tunnel` takes replies back through their entry node.
//! `released` sends on the packets of flows that an earlier release opened.
//! `xdp` runs the same `parse`, `track` and `shortcut` in the driver. `neighbour` takes ARP and neighbour discovery.

mod admit;
mod cache;
mod choose;
mod decapsulate;
mod delegate;
mod encapsulate;
mod forward;
mod fragments;
mod frame;
mod geneve;
mod handshake;
mod headers;
mod hook;
mod learn;
mod leave;
mod link;
mod migrate;
mod mss;
mod nat;
mod neighbour;
mod observe;
mod parse;
mod pipeline;
mod progress;
mod reject;
mod released;
mod remap;
mod review;
mod rewrite;
mod route;
mod sctp;
mod send;
mod shortcut;
mod skb;
mod slow_path;
mod split;
mod stages;
mod stop;
mod track;
mod tunnel;
mod upkeep;
mod values;
mod verdict;
mod xdp;

use aya_ebpf::{macros::classifier, programs::TcContext};
use shunt_common::wire::ETHERNET_LEN;
use skb::Skb;
use verdict::Verdict;

macro_rules! programs {
    ($($name:ident, $migrating:ident: $ingress:literal, $link_len:expr;)*) => {
        $(#[classifier]
        fn $name(ctx: TcContext) -> i32 {
            pipeline::run::<$ingress>(Skb::new(ctx), $link_len).0
        }

        #[classifier]
        fn $migrating(ctx: TcContext) -> i32 {
            migrate::switch::<$ingress>(Skb::new(ctx), $link_len).0
        })*
    };
}

programs! {
    shunt_ingress, shunt_mig_in: true, ETHERNET_LEN;
    shunt_egress, shunt_mig_out: false, ETHERNET_LEN;
    shunt_in_l3, shunt_mig_in3: true, 0;
    shunt_out_l3, shunt_mig_out3: false, 0;
}

/// A hook cannot hold a program twice, so the agent needs two of these to move a program on it.
#[classifier]
fn shunt_hold_old(_: TcContext) -> i32 {
    Verdict::NEXT.0
}

#[classifier]
fn shunt_hold_new(_: TcContext) -> i32 {
    Verdict::NEXT.0
}
