//! Devices whose drivers only a guest's kernel is sure to have. Each story builds its own under running agents.

use shunt_lab::*;

mod filters;
mod pods;
mod tunnels;

pub fn scenarios() -> Vec<Scenario> {
    let topics = [filters::scenarios(), pods::scenarios(), tunnels::scenarios()];
    let in_guests = topics.into_iter().flatten().map(|scenario| scenario.once().shunt_only().only_in_the_vm());
    in_guests.chain([pods::macvlan()]).collect()
}
