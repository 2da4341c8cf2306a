//! Where and when a packet is seen.

use shunt_common::{
    node::{Device, DeviceFlags, control},
    time::Ticks,
};

use super::skb::{PACKET_OTHERHOST, Skb};
use crate::maps::{self, DEVICES};

#[repr(C)]
pub struct Hook {
    /// All zero if the agent has yet to describe it.
    pub device: Device,
    pub now: Ticks,
    /// As it was before any route was looked up.
    pub generation: u32,
}

#[inline(always)]
pub fn generation() -> u32 {
    maps::control_word(control::GENERATION)
}

impl Hook {
    /// Returns whether the device is known.
    #[inline(always)]
    pub fn read_device(&mut self, skb: Skb) -> bool {
        let device = maps::find(&DEVICES, &skb.ifindex());
        match &device {
            Some(device) => self.device = **device,
            None => self.device = Device::default(),
        }
        device.is_some()
    }

    /// The device has any of `flags`.
    #[inline(always)]
    pub fn is_at(&self, flags: DeviceFlags) -> bool {
        self.device.flags.intersects(flags)
    }
}

#[inline(always)]
pub fn device_has(ifindex: u32, flags: DeviceFlags) -> bool {
    maps::find(&DEVICES, &ifindex).is_some_and(|device| device.flags.intersects(flags))
}

/// A device that has gone counts as a pod's: that pod's successor may have its address.
#[inline(never)]
pub fn is_pod_side(ifindex: u32) -> bool {
    maps::find(&DEVICES, &ifindex).is_none_or(|device| device.flags.contains(DeviceFlags::POD_SIDE))
}

/// A macvlan's frames arrive at its parent first, even those that the node has just translated and sent to a sibling.
#[inline(always)]
pub fn is_for_another_device(skb: Skb) -> bool {
    skb.pkt_type() == PACKET_OTHERHOST
        && maps::find(&DEVICES, &skb.ifindex())
            .is_some_and(|device| !device.flags.contains(DeviceFlags::RECEIVES_FOR_OTHERS))
}
