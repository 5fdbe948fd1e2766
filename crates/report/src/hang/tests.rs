//! Hangs that no public dump shows.

use std::collections::HashMap;

use sliceprof_trace::flight::{Dump, Entry, Group, State};

use super::HangReport;
use super::job::Job;

const WORLD: &str = "0";
/// Ranks 0 and 1, and ranks 2 and 3.
const PAIR: &str = "pair";

fn call(group: &str, operation: &str, number: i64, state: State) -> Entry {
    let is_point_to_point = operation.contains(['<', '>']);
    Entry {
        group: group.into(),
        number,
        operation: operation.into(),
        is_point_to_point,
        input_sizes: vec![vec![8]],
        state,
    }
}

fn pending(group: &str, number: i64) -> Entry {
    call(group, "all_reduce", number, State::Scheduled)
}

fn done(group: &str, number: i64) -> Entry {
    call(group, "all_reduce", number, State::Completed)
}

/// Of four ranks. Those without entries left no dump.
fn report(entries: [Vec<Entry>; 4]) -> HangReport {
    let mut job = Job::default();
    for (rank, entries) in (0..).zip(entries).filter(|(_, entries)| !entries.is_empty()) {
        let group = |name: &str, ranks| (name.into(), Group { description: String::new(), ranks });
        let groups = [group(WORLD, vec![0, 1, 2, 3]), group(PAIR, vec![rank & !1, rank | 1])].into();
        job.add(rank, Dump { groups, entries, other_counters: Vec::new() });
    }
    HangReport::of("dumps", &job.finish(), &HashMap::new())
}

fn culprits(entries: [Vec<Entry>; 4]) -> Vec<u32> {
    report(entries).findings.remove(0).ranks
}

#[test]
fn a_rank_that_waits_in_another_group_is_a_victim() {
    let waits = || vec![pending(WORLD, 5)];
    assert_eq!(
        culprits([waits(), waits(), vec![done(WORLD, 4), pending(PAIR, 9)], vec![done(PAIR, 8)]]),
        [3]
    );
}

#[test]
fn a_rank_without_a_dump_is_named_only_if_nothing_else_explains_the_wait() {
    let waits = || vec![pending(WORLD, 5)];
    assert_eq!(culprits([waits(), vec![], waits(), waits()]), [1]);
    assert_eq!(culprits([waits(), vec![], waits(), vec![done(WORLD, 4)]]), [3]);
    assert_eq!(culprits([waits(), vec![], vec![pending(PAIR, 9)], vec![]]), [3]);
}

#[test]
fn one_dump_of_four_blames_nobody() {
    assert_eq!(culprits([vec![pending(WORLD, 5)], vec![], vec![], vec![]]), [0_u32; 0]);
}

#[test]
fn the_rank_that_disagrees_with_most_is_named_and_a_tie_names_none() {
    let (usual, other) = (|| vec![pending(WORLD, 5)], || vec![call(WORLD, "broadcast", 5, State::Scheduled)]);
    let resized = vec![Entry { input_sizes: vec![vec![9]], ..pending(WORLD, 5) }];
    assert_eq!(culprits([usual(), usual(), other(), usual()]), [2]);
    assert_eq!(culprits([resized, usual(), usual(), usual()]), [0]);
    assert_eq!(culprits([usual(), usual(), other(), other()]), [0_u32; 0]);
}

#[test]
fn the_rank_that_takes_two_groups_in_another_order_is_named() {
    let waits = || vec![done(PAIR, 8), pending(WORLD, 5)];
    assert_eq!(culprits([waits(), waits(), waits(), vec![done(WORLD, 4), pending(PAIR, 9)]]), [3]);
}

#[test]
fn when_all_have_entered_only_a_start_can_tell_them_apart() {
    let entered = |state| vec![call(WORLD, "all_reduce", 5, state)];
    let all = report([State::Scheduled; 4].map(entered));
    assert!(all.findings[0].ranks.is_empty() && all.finding.contains("ranks 0-3 all entered all_reduce 5"));
    assert_eq!(
        culprits([State::Started, State::Scheduled, State::Started, State::Started].map(entered)),
        [1]
    );
}

#[test]
fn a_root_that_has_finished_its_broadcasts_does_not_make_its_receiver_a_culprit() {
    let broadcasts = |state| [7, 8].map(|number| call(PAIR, "broadcast", number, state)).to_vec();
    let root = [broadcasts(State::Completed), vec![pending(WORLD, 5)]].concat();
    let receiver =
        [vec![call(WORLD, "recv 1<-3", 4, State::Scheduled)], broadcasts(State::Scheduled)].concat();
    assert_eq!(culprits([root, receiver, vec![pending(WORLD, 5)], vec![done(WORLD, 4)]]), [3]);
}

#[test]
fn a_call_that_gloo_gave_up_still_shows_who_never_came() {
    let until = |last| (1..=last).map(|number| call(WORLD, "all_reduce", number, State::Retired)).collect();
    assert_eq!(culprits([6, 6, 4, 6].map(until)), [2]);
    assert!(report([6; 4].map(until)).findings.is_empty());
}
