//! Slices on one Perfetto track must nest, and the events of a line need not. Those that would
//! cross go to further tracks of the same name, which Perfetto draws as one.

use super::packets::Writer;

const MAX_LANES: usize = 256;
const DEEPEST_NESTING: usize = 1024;

pub(super) struct Lanes<'a> {
    process: u64,
    name: &'a str,
    lanes: Vec<Lane>,
}

struct Lane {
    track: u64,
    /// The time of the last packet. Nothing earlier may follow it.
    now: u64,
    /// The ends of the open slices, outermost first.
    open: Vec<u64>,
}

impl<'a> Lanes<'a> {
    pub fn new(process: u64, name: &'a str) -> Self {
        Self { process, name, lanes: Vec::new() }
    }

    /// Finds a track on which `begin` can start a slice, and sees to its end.
    pub fn place(&mut self, writer: &mut Writer, start: u64, end: u64, begin: impl FnOnce(&mut Writer, u64)) {
        let fits = |lane: &mut Lane| {
            lane.close_until(writer, start);
            lane.now <= start
                && lane.open.len() < DEEPEST_NESTING
                && lane.open.last().is_none_or(|outer| end <= *outer)
        };
        let index = self.lanes.iter_mut().position(fits).unwrap_or_else(|| {
            if self.lanes.len() == MAX_LANES {
                self.close(writer);
            }
            self.lanes.push(Lane { track: writer.track(self.process, self.name), now: 0, open: Vec::new() });
            self.lanes.len() - 1
        });
        let lane = &mut self.lanes[index];
        begin(writer, lane.track);
        lane.now = start;
        if end > start {
            lane.open.push(end);
        }
    }

    pub fn close(&mut self, writer: &mut Writer) {
        self.lanes.drain(..).for_each(|mut lane| lane.close_until(writer, u64::MAX));
    }
}

impl Lane {
    fn close_until(&mut self, writer: &mut Writer, time: u64) {
        while let Some(end) = self.open.pop_if(|end| *end <= time) {
            writer.end(self.track, end);
            self.now = end;
        }
    }
}
