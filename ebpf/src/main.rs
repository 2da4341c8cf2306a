//! shunt's kernel programs: cgroup socket hooks and TC programs that balance traffic from the agent's maps.
//!
//! The verifier shapes this code. It checks a function again at each call site, so big stages have one caller. It
//! tracks every register and stack slot but not map values, so the values that stages hand on live in a per-CPU map.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod conntrack;
mod health;
mod kernel;
mod maps;
mod packet;
mod report;
mod select;
mod socket;

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
