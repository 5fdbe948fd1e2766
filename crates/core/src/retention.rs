//! Which ended captures the coordinator forgets. Their traces stay in the logdir.

use std::time::Duration;

use crate::RefInstant;

/// Captures whose traces may wait in spools are kept beyond `--history`, up to this many.
pub const MAX_UNRECOVERED: usize = 1000;

pub struct Ended {
    pub id: String,
    pub finished: RefInstant,
    /// A spool may hold a trace that somebody still wants.
    pub may_be_spooled: bool,
    /// A spool is known to hold a trace of it.
    pub is_spooled: bool,
}

/// A capture stays while a spool is known to hold a trace of it. While one may, only `retention` applies.
pub fn expired(mut ended: Vec<Ended>, now: RefInstant, retention: Duration, history: usize) -> Vec<String> {
    ended.sort_unstable_by(|a, b| (b.finished, &b.id).cmp(&(a.finished, &a.id)));
    let mut unrecovered = 0;
    let is_expired = |(newer, capture): &(usize, Ended)| {
        unrecovered += usize::from(capture.may_be_spooled);
        let is_spared = capture.may_be_spooled && unrecovered <= MAX_UNRECOVERED;
        (*newer >= history && !is_spared || now.since(capture.finished) > retention) && !capture.is_spooled
    };
    ended.into_iter().enumerate().filter(is_expired).map(|(_, capture)| capture.id).collect()
}
