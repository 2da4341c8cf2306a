// Builds Cilium's agent, operator and CNI plugin.
module tools

go 1.24.0

require github.com/cilium/cilium v1.18.4

// Cilium builds with this fork.
replace github.com/osrg/gobgp/v3 => github.com/cilium/gobgp/v3 v3.0.0-20250717193620-26a4abb75464
