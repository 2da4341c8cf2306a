//! Tells kube-proxy's flows from shunt's. Both are in the kernel's conntrack, and look the same there.

use shunt_lab::*;

const UNTRANSLATED: u32 = 0x4b;

/// Marks n1's new flows that shunt's NAT has passed over. Make it after kube-proxy has started: of two chains with one
/// priority, the newer runs first.
pub struct Witness<'a> {
    node: &'a Node,
    _chains: [Undo; 2],
}

impl<'a> Witness<'a> {
    pub fn new(lab: &'a Lab) -> Self {
        let rule = format!("ct mark set {UNTRANSLATED}");
        let chain = |hook| lab.n1.firewall(&format!("nat hook {hook} priority -100"), &[&rule]);
        Self { node: &lab.n1, _chains: ["prerouting", "output"].map(chain) }
    }

    /// Whether kube-proxy has translated this connection, which must be younger than the witness.
    pub fn saw(&self, dial: Dial, stream: &Stream) -> bool {
        let (family, port) =
            (Family::of(dial.to.ip()).pick("ipv4", "ipv6"), stream.socket.local_addr().unwrap().port());
        // Closed connections linger in the table, and one of them may have had this port.
        let query = format!(
            "conntrack -L -f {family} -p tcp --state ESTABLISHED --dst-nat --mark {UNTRANSLATED} \
                 --sport {port} --dport {} -d {}",
            dial.to.port(),
            dial.to.ip()
        );
        !self.node.run(&query).trim().is_empty()
    }
}

/// Whether kube-proxy translates a new connection on n1.
pub fn served_by_kube_proxy(lab: &Lab, dial: Dial) -> bool {
    Witness::new(lab).saw(dial, &dial.tcp())
}
