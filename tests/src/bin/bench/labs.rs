//! Fresh nodes for each measurement, since a proxy's clean-up leaves hooks and flows that would slow the next.

use shunt_lab::{Lab, Source, Wiring};

#[derive(Default)]
pub struct Labs {
    last: Option<Lab>,
    is_started: bool,
}

impl Labs {
    /// The API server stays, and keeps the fleet.
    pub fn fresh(&mut self, wiring: Wiring) -> &Lab {
        let lab = match self.last.take() {
            Some(lab) => lab.rewire(wiring),
            None if std::mem::replace(&mut self.is_started, true) => panic!("there is no lab: see the first failure"),
            None => Lab::new(wiring, Source::Api),
        };
        self.last.insert(lab)
    }
}
