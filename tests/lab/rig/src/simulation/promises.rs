//! The promises of docs/architecture.md, checked against what the profilers did and what the bucket holds.

use sliceprof_core::capture::{Phase, Record, View};
use sliceprof_core::{Manifest, Outcome, Spec, State};
use sliceprof_logdir::sha256_of;
use sliceprof_trace::xspace;
use tokio::time::timeout;

use super::faults::Excuses;
use crate::bucket::Bucket;
use crate::time::{HOUR, MINUTE, SECOND, pass, skip};
use crate::{Outcomes, Rig};

type Kept = Result<(), String>;

macro_rules! require {
    ($holds:expr, $($otherwise:tt)+) => {
        if !$holds {
            return Err(format!($($otherwise)+));
        }
    };
}

/// Call it once every part has been repaired.
pub async fn check(
    rig: &Rig,
    spec: &Spec,
    id: Option<&String>,
    excuses: &Excuses,
) -> Result<Option<View>, String> {
    let mut first = None;
    if let Some(id) = id.filter(|_| !excuses.is_wiped) {
        let ended = timeout(5 * MINUTE, rig.reached(id, Phase::Done)).await;
        let view =
            ended.map_err(|_| "promise 3: the capture does not end")?.map_err(|cause| cause.message)?;
        every_target_has_an_outcome_and_a_cause(rig, &view)?;
        if !excuses.has_other_faults {
            no_deadline_ran_while_the_coordinator_could_not_hear(rig, &view)?;
        }
        first = Some(view);
    }
    rig.all_connected().await;
    // An export that began before its agent heard of the end has 8 s.
    for _ in 0..12 {
        pass(SECOND).await;
        if !excuses.is_wiped && !rig.hosts.iter().any(|host| host.profiler.is_locked()) {
            break;
        }
    }
    require!(
        !rig.hosts.iter().any(|host| host.profiler.is_locked()),
        "promise 1: a profiler is left running"
    );

    let records = rig.store.records();
    let ids: Vec<_> = records.iter().map(|record| &record.request.id).collect();
    require!(ids.iter().all(|stored| Some(*stored) == id), "one request, accepted as {id:?}, made {ids:?}");
    each_attempt_is_recorded_at_most_once(rig, spec, records.first())?;
    fetch_returns_every_trace_that_was_spooled(rig, records.first(), excuses).await?;
    if let Some(record) = records.first().filter(|record| !record.rebuilt) {
        // Within a quarter of an hour a late trace is found, and a manifest that seemed to fail is written.
        if record.lacks_manifest() || the_session_is_what_its_manifest_says(rig, record).await.is_err() {
            skip(HOUR).await;
            pass(MINUTE).await;
        }
        the_session_is_what_its_manifest_says(rig, record).await?;
        spools_keep_only_what_is_not_stored(rig, record).await?;
    }
    let clobbered = rig.bucket.clobbered.lock();
    require!(clobbered.is_empty(), "promise 9: {clobbered:?} was overwritten or deleted");
    if let Some(view) = first.as_ref().filter(|_| !excuses.has_stepped_a_host) {
        the_skew_is_true(rig, &view.manifest, records[0].round)?;
    }
    Ok(first)
}

fn every_target_has_an_outcome_and_a_cause(rig: &Rig, view: &View) -> Kept {
    let manifest = &view.manifest;
    let is_resolved = !manifest.targets.is_empty() || manifest.attempts > 0;
    require!(!is_resolved || manifest.targets.len() == rig.hosts.len(), "promise 3: a target is forgotten");
    for target in &manifest.targets {
        let is_explained = target.outcome == Outcome::Captured || target.message.is_some();
        require!(is_explained, "promise 3: {} ended {} with no cause", target.name, target.outcome);
    }
    let is_whole = manifest.captured().count() == rig.hosts.len();
    require!(
        manifest.state != State::Succeeded || is_whole,
        "success is reported with {:?}",
        view.outcomes()
    );
    Ok(())
}

fn no_deadline_ran_while_the_coordinator_could_not_hear(rig: &Rig, view: &View) -> Kept {
    let round = rig.store.records()[0].round;
    for (host, target) in
        rig.hosts.iter().zip(&view.manifest.targets).filter(|_| view.manifest.window.is_some())
    {
        let was_spooled =
            host.profiler.sessions().iter().any(|session| session.gave_trace && session.round == round);
        let is_captured = target.outcome == Outcome::Captured;
        require!(
            is_captured || !was_spooled,
            "promise 3: {} ended {} by the coordinator's fault",
            host.name,
            target.outcome
        );
    }
    Ok(())
}

fn each_attempt_is_recorded_at_most_once(rig: &Rig, spec: &Spec, record: Option<&Record>) -> Kept {
    let record = record.filter(|record| !record.rebuilt);
    require!(
        record.is_none_or(|record| record.attempts <= spec.max_attempts()),
        "there were too many attempts"
    );
    for host in &rig.hosts {
        let rounds: Vec<_> = host.profiler.sessions().iter().map(|session| session.round).collect();
        let is_once = rounds.is_sorted_by(|a, b| a < b)
            && record.is_none_or(|record| rounds.len() <= (record.attempts + record.probes) as usize);
        require!(is_once, "promise 2: {} recorded in rounds {rounds:?}", host.name);
    }
    Ok(())
}

async fn fetch_returns_every_trace_that_was_spooled(
    rig: &Rig,
    record: Option<&Record>,
    excuses: &Excuses,
) -> Kept {
    let fetched = match record {
        Some(record) => Some(rig.fetch(&record.request.id).await),
        None => None,
    };
    if let Some((fetched, record)) = fetched.as_ref().zip(record) {
        traces_are_whole_and_of_one_window(rig, &fetched.logdir, &fetched.view.manifest, record.round)
            .await?;
    }
    if record.is_some_and(Record::is_cancelled) || excuses.is_wiped && excuses.was_steered {
        return Ok(());
    }
    for (_, host) in rig.hosts.iter().enumerate().filter(|(place, _)| !excuses.cut_spools.contains(place)) {
        let is_of_last_window =
            |round| record.is_none_or(|record| record.round == round && record.attempts > 0);
        let was_spooled = host
            .profiler
            .sessions()
            .iter()
            .any(|session| session.gave_trace && is_of_last_window(session.round));
        let manifest = fetched.as_ref().map(|fetched| &fetched.view.manifest);
        let is_fetched = manifest.is_some_and(|all| all.captured().any(|target| target.name == host.name));
        require!(
            is_fetched || !was_spooled,
            "promise 8: fetch lacks the trace of {}: {manifest:#?}",
            host.name
        );
    }
    Ok(())
}

async fn traces_are_whole_and_of_one_window(
    rig: &Rig,
    logdir: &Bucket,
    manifest: &Manifest,
    round: u32,
) -> Kept {
    let mut files = logdir.session(&manifest.session).await;
    files.retain(|name, _| !name.starts_with("manifest."));
    for target in manifest.captured() {
        let name = &target.name;
        let trace =
            files.remove(target.artifacts.file().unwrap()).ok_or(format!("promise 4: {name} has no file"))?;
        let has_events =
            xspace::scan(&trace[..], trace.len() as u64).is_ok_and(|(facts, _)| facts.events > 0);
        require!(
            has_events && target.artifacts.sha256() == sha256_of(&trace[..]).ok().as_deref(),
            "promise 4: the file of {name} is bad"
        );
        let host = rig.hosts.iter().find(|host| host.name == *name).unwrap();
        let mark = host.profiler.mark(&manifest.id, round);
        require!(String::from_utf8_lossy(&trace).contains(&mark), "the file of {name} is of another window");
    }
    require!(files.is_empty(), "no manifest lists {:?}", files.keys());
    Ok(())
}

async fn the_session_is_what_its_manifest_says(rig: &Rig, record: &Record) -> Kept {
    let (id, session) = (&record.request.id, &record.request.session);
    let (stored, shown) = (rig.bucket.manifest(session).await, rig.ended(id).await.manifest);
    let listed =
        |manifest: &Manifest| manifest.captured().map(|target| target.artifacts.clone()).collect::<Vec<_>>();
    let expected = Some(listed(&shown)).filter(|traces| !traces.is_empty());
    require!(
        stored.as_ref().map(listed) == expected,
        "promise 5: the logdir has {stored:#?}, for {shown:#?}"
    );
    traces_are_whole_and_of_one_window(rig, &rig.bucket, &shown, record.round).await
}

async fn spools_keep_only_what_is_not_stored(rig: &Rig, record: &Record) -> Kept {
    let manifest = rig.ended(&record.request.id).await.manifest;
    let spare = || {
        let stored =
            rig.hosts.iter().filter(|host| manifest.captured().any(|target| target.name == host.name));
        stored.flat_map(|host| host.spooled()).next()
    };
    if spare().is_some() {
        pass(10 * SECOND).await;
    }
    spare().map_or(Ok(()), |trace| Err(format!("{} is stored, and still in its spool", trace.display())))
}

fn the_skew_is_true(rig: &Rig, manifest: &Manifest, round: u32) -> Kept {
    let measured = manifest.captured().filter(|target| target.start_delay_us.is_some());
    let sessions = measured.flat_map(|target| rig.hosts[target.rank as usize].profiler.sessions());
    let starts: Vec<_> =
        sessions.filter(|session| session.round == round).filter_map(|session| session.began).collect();
    let Some((skew, uncertainty)) = manifest.start_skew_us.zip(manifest.start_skew_uncertainty_us) else {
        return Ok(());
    };
    let truly = (*starts.iter().max().unwrap() - *starts.iter().min().unwrap()).as_micros() as i64;
    // Each start is rounded to a microsecond.
    require!(
        (skew - truly).abs() <= uncertainty + 2,
        "promise 6: the skew is {truly} µs, not {skew} ± {uncertainty}"
    );
    Ok(())
}
