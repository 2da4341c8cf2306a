//! The shunt agent. This library exists for the binary and its tests; the supported one is `shunt-services`.

pub mod datapath;
