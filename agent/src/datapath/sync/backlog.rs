//! The Services that wait to be written. Work goes in steps, and each new change has the next one, so a small change
//! never waits behind a large one.

use std::collections::{BTreeSet, VecDeque};

use anyhow::Result;
use shunt_services::{Endpoint, EndpointGroup, NodeView, Outline, ServiceName};

use super::writer::Writer;
use crate::datapath::services::plan::{Balancing, Desired, Job, Plan, Planner};

/// The [`Plan::effort`] of one step. It also bounds the memory that a step takes.
const STEP: usize = 4096;

/// A Service, with the endpoints of each of its groups.
pub struct Resolved {
    pub outline: Outline,
    pub groups: Vec<Vec<Endpoint>>,
}

impl From<Outline> for Resolved {
    fn from(outline: Outline) -> Self {
        Self { groups: outline.groups.iter().map(EndpointGroup::endpoints).collect(), outline }
    }
}

/// Hears of what a sync finds out, so that each Service is computed once.
pub trait Observer {
    /// The maps now serve it, or no longer do.
    fn service(&mut self, name: &ServiceName, service: Option<&Resolved>);
    fn warn(&mut self, name: &ServiceName, reason: &str, message: &str);
}

struct Begun {
    name: ServiceName,
    service: Option<Resolved>,
    job: Job,
}

pub struct Backlog {
    pub planner: Planner,
    /// In order, so that the same Services fit whenever there is not room for all.
    waiting: BTreeSet<ServiceName>,
    /// Large Services, which take turns.
    begun: VecDeque<Begun>,
}

/// Each method that returns a number returns how many entries it changed.
impl Backlog {
    pub fn new(planner: Planner) -> Self {
        Self { planner, waiting: BTreeSet::new(), begun: VecDeque::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.begun.is_empty()
    }

    pub fn add(&mut self, names: impl IntoIterator<Item = ServiceName>) {
        self.waiting.extend(names);
    }

    /// Takes one step, through as many of `names` as it can. A large one gets only a port, and the rest of it waits.
    pub fn begin(
        &mut self,
        names: &mut impl Iterator<Item = ServiceName>,
        view: &NodeView,
        writer: &mut Writer,
        observer: &mut impl Observer,
    ) -> Result<usize> {
        let (mut plan, mut done) = (Plan::default(), Vec::new());
        while plan.effort < STEP
            && let Some(name) = names.next()
        {
            let service = view.outline(&name).map(Resolved::from);
            let desired = service.as_ref().map_or_else(Desired::default, |Resolved { outline, groups }| {
                let complain = |problem: String| observer.warn(&name, "InvalidAnnotation", &problem);
                plan.effort += groups.iter().map(Vec::len).sum::<usize>();
                Desired::new(outline, groups, Balancing::of(&writer.options).annotated(&outline.annotations, complain))
            });
            let mut job = self.planner.begin(&name, desired);
            self.waiting.remove(&name);
            if let Some(overtaken) =
                self.begun.iter().position(|one| one.name == name).and_then(|at| self.begun.remove(at))
            {
                job.resume_after(&overtaken.job);
                // It may never stop changing.
                observer.service(&name, service.as_ref());
            }
            plan.effort += 8;
            if self.planner.advance(&mut plan, &mut job, STEP) {
                done.push((name, service));
            } else {
                self.begun.push_back(Begun { name, service, job });
            }
        }
        let changed = writer.apply(&plan, self.planner.summary())?;
        // A health check must not pass before its Service is served.
        done.iter().for_each(|(name, service)| observer.service(name, service.as_ref()));
        Ok(changed)
    }

    /// Takes one step through the Services that wait, and one through a large one.
    pub fn advance(&mut self, view: &NodeView, writer: &mut Writer, observer: &mut impl Observer) -> Result<usize> {
        let mut waiting = std::mem::take(&mut self.waiting);
        let changed = self.begin(&mut std::iter::from_fn(|| waiting.pop_first()), view, writer, observer)?;
        self.waiting = waiting;
        let Some(mut begun) = self.begun.pop_front() else { return Ok(changed) };
        let mut plan = Plan::default();
        let is_done = self.planner.advance(&mut plan, &mut begun.job, STEP);
        let changed = changed + writer.apply(&plan, self.planner.summary())?;
        if is_done {
            observer.service(&begun.name, begun.service.as_ref());
        } else {
            self.begun.push_back(begun);
        }
        Ok(changed)
    }

    pub fn finish(&mut self, view: &NodeView, writer: &mut Writer, observer: &mut impl Observer) -> Result<usize> {
        let mut changed = 0;
        while !self.is_empty() {
            changed += self.advance(view, writer, observer)?;
        }
        Ok(changed)
    }
}
