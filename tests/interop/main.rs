//! shunt beside real CNIs and firewalls. Each scenario makes the same calls under kube-proxy and under shunt, and any
//! difference fails it.

mod calico;
mod compare;
mod firewalls;
mod flannel;
mod kube_router;
mod policies;
mod root;

fn main() -> std::process::ExitCode {
    let all = [calico::scenarios(), firewalls::scenarios(), flannel::scenarios(), kube_router::scenarios()];
    shunt_lab::run_scenarios(all.into_iter().flatten().map(|scenario| scenario.bare().spoils_the_lab()))
}
