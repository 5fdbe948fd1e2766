//! How deep the events of each name lie in others of their thread.
//!
//! Their times cannot tell. The profiler loses an event that is open at an edge of the window and keeps those
//! inside it, so a parent can have less time than its child.

use crate::events::Event;

/// Events nest a few deep. A deeper stack is damage, and must not grow with the trace.
pub(super) const DEEPEST: usize = 256;

/// The start and end of the events that are open on one line.
#[derive(Default)]
pub(super) struct Open(Vec<(i64, i64)>);

/// By activity: the depth that leads, and by how much time. It is Boyer and Moore's majority vote.
#[derive(Default)]
pub(super) struct Depths(Vec<(u32, u64)>);

impl Depths {
    /// Takes the events of a line in the order in which they start.
    pub fn add(&mut self, Open(open): &mut Open, activity: usize, event: &Event) {
        while open.pop_if(|(start, end)| event.start_ns < *start || event.end_ns > *end).is_some() {}
        let (depth, ns) = (open.len() as u32, event.end_ns.abs_diff(event.start_ns));
        if open.len() < DEEPEST {
            open.push((event.start_ns, event.end_ns));
        }
        if self.0.len() <= activity {
            self.0.resize(activity + 1, (0, 0));
        }
        let (leader, lead_ns) = self.0[activity];
        self.0[activity] = if depth == leader {
            (leader, lead_ns.saturating_add(ns))
        } else {
            (if ns > lead_ns { depth } else { leader }, lead_ns.abs_diff(ns))
        };
    }

    /// Where it spent more than half of its time, if there is such a depth.
    pub fn of(&self, activity: usize) -> u32 {
        self.0.get(activity).map_or(0, |(depth, _)| *depth)
    }
}
