use super::*;

const SECOND: Duration = Duration::from_secs(1);
const STALL_AFTER: Duration = Duration::from_secs(30);

/// Four ranks that report every second, with steps of one second.
struct Job {
    monitor: JobMonitor,
    now: RefInstant,
    progress: Progress,
    /// This rank has ended, and reports no more.
    ended: Option<u32>,
    /// When stacks were asked for, in seconds of idling.
    asked: Vec<u64>,
}

impl Job {
    fn stepping() -> Self {
        let progress = Progress { step: Some(0), step_time: Some(SECOND), ..Progress::default() };
        let (monitor, now) = (JobMonitor::default(), RefInstant(0));
        let mut job = Self { monitor, now, progress, ended: None, asked: Vec::new() };
        job.step(20);
        job
    }

    fn second(&mut self, stacks_say: &Diagnosis) {
        self.now = self.now + SECOND;
        for rank in (0..4).filter(|rank| Some(*rank) != self.ended) {
            self.monitor.report(self.now, &format!("w{rank}"), &declared(rank), self.progress.clone());
        }
        if self.monitor.tick(self.now, STALL_AFTER).is_some() {
            self.asked.push(self.progress.idle.as_secs());
            self.monitor.examined(self.now, Some(format!("c{}", self.asked.len())), stacks_say.clone());
        }
    }

    fn step(&mut self, count: u32) {
        for _ in 0..count {
            (self.progress.step, self.progress.idle) =
                (self.progress.step.map(|step| step + 1), Duration::ZERO);
            self.second(&hang());
        }
    }

    fn idle(&mut self, seconds: u32, stacks_say: &Diagnosis) {
        for _ in 0..seconds {
            self.progress.idle += SECOND;
            self.second(stacks_say);
        }
    }

    fn end(&mut self, rank: u32) {
        let ended = Progress { life: Life::Ended, ..self.progress.clone() };
        self.monitor.report(self.now, &format!("w{rank}"), &declared(rank), ended);
        self.ended = Some(rank);
    }

    fn pause(&mut self, rank: u32, duration: Duration) {
        self.report_pause(rank, duration, false);
    }

    fn report_pause(&mut self, rank: u32, duration: Duration, is_wait: bool) {
        let pauses =
            vec![Pause { age: Duration::ZERO, duration, place: "save (train.py:7)".into(), is_wait }];
        self.monitor.report(
            self.now,
            &format!("w{rank}"),
            &declared(rank),
            Progress { pauses, ..self.progress.clone() },
        );
    }

    fn status(&self) -> JobStatus {
        self.monitor.status(self.now, RefInstant(0))
    }

    fn incidents(&self) -> Vec<(IncidentKind, Vec<u32>, u64)> {
        let brief = |incident: Incident| (incident.kind, incident.ranks, incident.duration.as_secs());
        self.status().incidents.into_iter().map(brief).collect()
    }
}

fn declared(rank: u32) -> Declared {
    format!("job=train,rank={rank},size=4,addr=h:1").parse().unwrap()
}

fn hang() -> Diagnosis {
    Diagnosis::new(true, &[2], "read (data.py:3)")
}

#[test]
fn one_hang_is_one_incident_through_a_restart_and_its_ranks_own_report() {
    let mut job = Job::stepping();
    job.idle(50, &hang());
    assert_eq!(job.status().state, JobState::Stalled);
    job.monitor = JobMonitor::restore(job.monitor.log().clone());
    job.idle(50, &hang());
    job.pause(2, 100 * SECOND);
    job.step(200);

    assert_eq!((job.status().state, &job.asked[..]), (JobState::Running, &[30][..]));
    assert_eq!(job.incidents(), [(IncidentKind::Hang, vec![2], 100)]);
}

#[test]
fn a_hang_that_ended_while_the_coordinator_was_away_does_not_hide_the_next() {
    let mut job = Job::stepping();
    job.idle(50, &hang());
    // The job went on, and has now been idle for most of the outage.
    (job.now, job.progress.idle) = (job.now + 1000 * SECOND, 900 * SECOND);
    job.monitor = JobMonitor::restore(job.monitor.log().clone());
    job.idle(2, &Diagnosis::new(true, &[1], "save (train.py:7)"));

    assert_eq!(job.incidents(), [(IncidentKind::Hang, vec![2], 50), (IncidentKind::Hang, vec![1], 902)]);
}

#[test]
fn a_stall_that_is_no_hang_is_examined_again_and_may_become_one() {
    let mut job = Job::stepping();
    job.idle(100, &Diagnosis::new(false, &[], "every rank is saving"));
    assert_eq!(
        (job.status().state, job.incidents()),
        (JobState::Running, vec![(IncidentKind::Pause, vec![], 100)])
    );
    job.idle(100, &hang());

    assert_eq!(
        (&job.asked[..], job.incidents()),
        (&[30, 60, 120][..], vec![(IncidentKind::Hang, vec![2], 200)])
    );
    assert_eq!(job.monitor.take_news().len(), 2);
}

#[test]
fn compiling_long_steps_a_slow_rhythm_and_an_orderly_end_are_no_stall() {
    let changes: [fn(&mut Progress); 4] = [
        |progress| progress.step_time = None,
        |progress| progress.step_time = Some(11 * SECOND),
        |progress| progress.usual_idle = 51 * SECOND,
        |progress| progress.life = Life::Exiting,
    ];
    for change in changes {
        let mut job = Job::stepping();
        change(&mut job.progress);
        job.idle(100, &hang());
        assert!(job.asked.is_empty(), "{:?}", job.progress);
    }
}

#[test]
fn the_stacks_of_long_steps_are_taken_before_jax_aborts_the_survivors_of_a_dead_rank() {
    let mut job = Job::stepping();
    let waiting = Progress { step_time: Some(20 * SECOND), idle: 61 * SECOND, ..job.progress.clone() };
    (0..4)
        .for_each(|rank| job.monitor.report(job.now, &format!("w{rank}"), &declared(rank), waiting.clone()));
    assert_eq!(job.monitor.tick(job.now, STALL_AFTER), None);

    job.monitor.report(job.now, "w2", &declared(2), Progress { life: Life::Ended, ..waiting });
    assert!(job.monitor.tick(job.now, STALL_AFTER).is_some());
}

#[test]
fn a_lost_rank_is_one_hang_even_if_the_survivors_go_on_dispatching_for_a_while() {
    let mut job = Job::stepping();
    job.end(2);
    job.step(40);
    job.idle(60, &hang());
    assert_eq!((job.asked.len(), job.status().state), (1, JobState::Stalled));
    assert_eq!(job.incidents(), [(IncidentKind::Hang, vec![2], 100)]);
}

#[test]
fn a_rank_that_the_job_does_without_is_examined_once() {
    let mut job = Job::stepping();
    job.end(2);
    (0..200).for_each(|_| job.second(&Diagnosis::default()));
    assert_eq!((job.asked.len(), job.incidents(), job.status().state), (1, vec![], JobState::Running));
}

#[test]
fn ranks_that_are_not_heard_are_gone_and_not_stalled() {
    let mut job = Job::stepping();
    job.now = job.now + 100 * SECOND;
    assert_eq!((job.monitor.tick(job.now, STALL_AFTER), job.status().state), (None, JobState::Gone));
}

#[test]
fn a_pause_names_a_rank_only_if_the_others_did_not_pause_too() {
    let mut job = Job::stepping();
    job.pause(2, 3 * SECOND);
    job.step(10);
    for rank in 0..4 {
        job.pause(rank, 5 * SECOND);
        job.step(1);
    }
    job.step(20);

    assert_eq!(job.incidents(), [(IncidentKind::Pause, vec![2], 3), (IncidentKind::Pause, vec![], 8)]);
    assert_eq!(job.status().incidents[0].hosts, ["w2"]);
    assert_eq!(job.status().incidents[1].cause, "every rank: save (train.py:7)");
}

#[test]
fn a_wait_is_an_incident_only_where_no_pause_explains_it_and_names_nobody() {
    let mut job = Job::stepping();
    // Ranks with runs queued wait for less than the pause, and the others for a little more.
    for waited in [3, 11] {
        job.report_pause(0, waited * SECOND, true);
        job.pause(2, 10 * SECOND);
        job.step(30);
    }
    job.report_pause(1, 6 * SECOND, true);
    job.step(20);

    let by_rank_2 = (IncidentKind::Pause, vec![2], 10);
    assert_eq!(job.incidents(), [by_rank_2.clone(), by_rank_2, (IncidentKind::Pause, vec![], 6)]);
}

#[test]
fn a_long_run_keeps_a_bounded_history_and_its_hang() {
    let mut job = Job::stepping();
    job.idle(40, &hang());
    for _ in 0..1500 {
        job.step(10);
        job.pause(1, SECOND);
    }

    let JobStatus { history, incidents, .. } = job.status();
    assert!(history.len() < 600 && history[0].step < 20, "{} from {:?}", history.len(), history[0]);
    assert_eq!((incidents.len(), incidents[0].kind), (200, IncidentKind::Hang));
}
