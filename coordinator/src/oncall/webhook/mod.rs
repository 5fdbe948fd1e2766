//! Posts a message when an incident begins, and one when it ends. `outbox` decides which, and this sends them.

mod outbox;

use std::error::Error;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use reqwest::{Client, StatusCode, Url, header, redirect};
use serde_json::{Value, json};
use sliceprof_core::capture::Phase;
use sliceprof_core::ledger::{Incident, IncidentKind, JobState, Ledger};
use sliceprof_core::spec::JobRef;
use sliceprof_core::time::human;
use sliceprof_core::{ApiError, printable};
use tokio::sync::Mutex;
use tokio::time::sleep;

use self::outbox::{Event, Outbox};
use super::settings::Webhook;
use super::wording::{self, Ending};
use crate::engine::Engine;
use crate::now;
use crate::store::{decode, put};

const KEY: &str = "webhook";
const TICK: Duration = Duration::from_millis(250);
/// Slack takes one message a second.
const PACE: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_PAUSE: Duration = Duration::from_secs(60);
const GIVE_UP_AFTER: Duration = Duration::from_secs(6 * 3600);
/// A job counts as gone only after this, since ranks that have just fallen silent may yet report how they ended.
const SILENCE: Duration = Duration::from_secs(15);
/// A slowdown's capture names the rank, so its message waits for that.
const DIAGNOSIS_TIMEOUT: Duration = Duration::from_secs(90);

pub(super) async fn run_forever(engine: &Engine) {
    let Some(Webhook(url)) = &engine.policy.on_call.webhook else { return };
    let outbox = match load(engine).await {
        Ok(outbox) => Mutex::new(outbox),
        Err(cause) => return tracing::error!("the webhook gets no messages: {cause}"),
    };
    tokio::join!(follow_forever(engine, &outbox), deliver_forever(engine, &outbox, url));
}

async fn load(engine: &Engine) -> Result<Outbox, ApiError> {
    if let Some(stored) = engine.store.get(KEY).await? {
        return decode(KEY, &stored);
    }
    let outbox = Outbox::new(now());
    save(engine, &outbox).await;
    Ok(outbox)
}

async fn save(engine: &Engine, outbox: &Outbox) {
    if let Err(cause) = async { engine.store.commit(vec![put(KEY.into(), outbox)?]).await }.await {
        tracing::warn!("cannot save the webhook's messages: {cause}");
    }
}

async fn follow_forever(engine: &Engine, outbox: &Mutex<Outbox>) {
    loop {
        sleep(TICK).await;
        let (mut outbox, now) = (outbox.lock().await, now());
        let (before, is_warming_up) = (outbox.waiting.len(), engine.registry.is_warming_up());
        let mut awaits_an_end = false;
        let known = engine.each_ledger(|job, ledger| {
            let is_silent = ledger.state(now) == JobState::Gone;
            let is_gone = is_silent && now.since(ledger.log().last_heard) > SILENCE;
            awaits_an_end |= is_silent && !is_gone && ledger.incidents().iter().any(|one| one.is_ongoing);
            // Its ranks may still be finding this coordinator.
            if !(is_gone && is_warming_up) {
                let incidents = ledger.incidents().iter().filter(|one| !awaits_diagnosis(engine, one));
                outbox.follow(&job.to_string(), incidents, is_gone, now, |event, incident| {
                    let ending = ending(engine, job, ledger, incident);
                    body(engine, job, event, incident, ending)
                });
            }
            Some(job.to_string())
        });
        outbox.forget_all_but(known.into_iter().collect(), now);
        engine.metrics.webhook_waiting.set(outbox.waiting.len() as i64);
        if outbox.waiting.len() != before {
            save(engine, &outbox).await;
        }
        if outbox.waiting.is_empty() && !awaits_an_end {
            engine.paged.send_replace(now);
        }
    }
}

fn ending(engine: &Engine, job: &JobRef, ledger: &Ledger, incident: &Incident) -> Ending {
    let attempt = ledger.attempts().iter().rfind(|attempt| attempt.began <= incident.time);
    let has_ended_too = |ended| ended <= incident.time + incident.duration + PACE;
    match incident.kind {
        IncidentKind::Hang | IncidentKind::Crash
            if engine.notes.of(job, |notes| notes.aborted.contains(&incident.time)) =>
        {
            Ending::Aborted
        }
        _ if incident.is_ongoing => Ending::Silence,
        IncidentKind::Hang | IncidentKind::Crash => Ending::AttemptEnded,
        _ if attempt.and_then(|attempt| attempt.ended).is_some_and(has_ended_too) => Ending::AttemptEnded,
        _ => Ending::Recovered,
    }
}

fn awaits_diagnosis(engine: &Engine, incident: &Incident) -> bool {
    let is_fresh =
        incident.kind == IncidentKind::Slowdown && incident.is_ongoing && incident.ranks.is_empty();
    let record = incident.capture_id.as_ref().filter(|_| is_fresh).and_then(|id| engine.record(id).ok());
    record.is_some_and(|it| it.phase != Phase::Done && now().since(it.request.created) < DIAGNOSIS_TIMEOUT)
}

fn body(engine: &Engine, job: &JobRef, event: Event, incident: &Incident, ending: Ending) -> Value {
    let (name, incident, mut text) = match event {
        Event::Began { is_last } => {
            let held =
                if is_last { " It has had so many of these that the next are not sent for now." } else { "" };
            ("began", incident.clone(), wording::sentence(job, incident) + held)
        }
        Event::Ended(kind) => {
            let incident = Incident { kind, is_ongoing: false, ..incident.clone() };
            let text = wording::ending(job, &incident, ending);
            ("ended", incident, text)
        }
    };
    let on_call = &engine.policy.on_call;
    let url = on_call.link(job, &incident);
    text.extend(on_call.opened_by.iter().map(|command| format!(" Run {command}, and open")));
    text.extend(url.iter().map(|url| format!(" {url}")));
    // Slack reads links and mentions from these three characters, even with `mrkdwn` off.
    let text = printable(&text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    json!({"text": text, "mrkdwn": false, "event": name, "job": job, "url": url, "incident": incident.to_json()})
}

/// In order, one at a time, and at least once.
async fn deliver_forever(engine: &Engine, outbox: &Mutex<Outbox>, url: &Url) {
    let backoff = ExponentialBuilder::new().with_max_delay(MAX_PAUSE).without_max_times();
    let (mut pauses, mut client, mut is_retry) = (backoff.build(), None, false);
    loop {
        let next = outbox.lock().await.waiting.front().cloned();
        let Some(message) = next else {
            sleep(TICK).await;
            continue;
        };
        // A job's next run takes over the messages that its last one left, perhaps days later.
        let posted = match now().since(message.made) < GIVE_UP_AFTER {
            true => post(&mut client, url, &message.body).await,
            false => {
                Err(Failure { cause: format!("was not reached for {}", human(GIVE_UP_AFTER)), retry: None })
            }
        };
        let result = match posted {
            Ok(()) => "sent",
            Err(Failure { cause, retry: Some(asked) }) => {
                // A job's log shows only errors, and its own coordinator may end before the message is given up.
                match std::mem::replace(&mut is_retry, true) {
                    false => tracing::error!("the webhook {cause}; trying again"),
                    true => tracing::warn!("the webhook {cause}; trying again"),
                }
                engine.metrics.count_post("retried");
                sleep(pauses.next().unwrap_or(MAX_PAUSE).max(asked).min(MAX_PAUSE)).await;
                continue;
            }
            Err(Failure { cause, .. }) => {
                tracing::error!("the webhook {cause}, so a message is lost; check its URL");
                "lost"
            }
        };
        engine.metrics.count_post(result);
        (pauses, is_retry) = (backoff.build(), false);
        let mut outbox = outbox.lock().await;
        outbox.waiting.pop_front();
        save(engine, &outbox).await;
        drop(outbox);
        sleep(PACE).await;
    }
}

struct Failure {
    cause: String,
    /// The least time to wait, unless another try is of no use.
    retry: Option<Duration>,
}

/// The client is made late, since it loads the system's certificates.
async fn post(client: &mut Option<Client>, url: &Url, body: &Value) -> Result<(), Failure> {
    let unreachable = |error: reqwest::Error| {
        let error = error.without_url();
        let causes = std::iter::successors(Some(&error as &dyn Error), |cause| (*cause).source());
        let cause = causes.last().map(ToString::to_string).unwrap_or_default();
        Failure { cause: format!("cannot be reached: {cause}"), retry: Some(Duration::ZERO) }
    };
    let client = match client {
        Some(client) => client,
        None => client.insert(
            Client::builder()
                .timeout(TIMEOUT)
                .redirect(redirect::Policy::none())
                .build()
                .map_err(unreachable)?,
        ),
    };
    let response = client.post(url.clone()).json(body).send().await.map_err(unreachable)?;
    let status = response.status();
    if status.is_success() {
        return Ok(());
    }
    let asked =
        response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    let may_pass = status.is_server_error()
        || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT);
    Err(Failure {
        cause: format!("answered {status}"),
        retry: may_pass.then(|| Duration::from_secs(asked.unwrap_or(0))),
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use axum::{Json, Router, routing};

    use super::outbox::Message;
    use super::*;
    use crate::store::Store;
    use crate::{JobCoordinator, Memory, Mode, OnCall, Policy, Roots};

    #[tokio::test]
    async fn a_message_that_an_earlier_run_left_too_long_ago_pages_nobody() {
        let (posted, mut received) = tokio::sync::mpsc::unbounded_channel();
        let take = routing::post(async move |Json(body): Json<Value>| posted.send(body).unwrap());
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let webhook = Webhook::new(&format!("http://{}/", listener.local_addr().unwrap())).ok();
        tokio::spawn(async { axum::serve(listener, Router::new().route("/", take)).await });
        let (store, mut outbox) = (Arc::<Memory>::default(), Outbox::new(now()));
        let left = [(now() - GIVE_UP_AFTER, "old"), (now(), "new")];
        outbox.waiting.extend(left.map(|(made, text)| Message { made, body: text.into() }));
        store.commit(vec![put(KEY.into(), &outbox).unwrap()]).await.unwrap();
        let policy = Policy {
            roots: Roots::new("/unused", &[]).unwrap(),
            limits: Default::default(),
            timing: Default::default(),
            retention: Duration::MAX,
            history: 1,
            stall_after: Duration::ZERO,
            on_call: OnCall { webhook, ..OnCall::default() },
        };

        let _coordinator =
            JobCoordinator::start(JobRef::Named("train".into()), policy, store, Mode::Live).await.unwrap();

        assert_eq!(tokio::time::timeout(TIMEOUT * 6, received.recv()).await.unwrap().unwrap(), "new");
    }
}
