//! A capture's progress: one live line on a terminal, one line for each change elsewhere.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use sliceprof_core::capture::{Phase, Tally, View};
use sliceprof_core::spec::Length;
use sliceprof_core::time::human;

use super::{note, plain};

/// A log of a long phase shows that it is alive this often.
const PLAIN_EVERY: Duration = Duration::from_secs(5);

pub struct Progress {
    bar: ProgressBar,
    phase: Cell<Option<Phase>>,
    note: RefCell<Option<String>>,
    phase_began: Cell<Instant>,
    written: Cell<Instant>,
    fetched: Cell<u64>,
}

impl Progress {
    pub fn new() -> Self {
        let bar = ProgressBar::new_spinner();
        if !bar.is_hidden() {
            bar.set_style(style("{spinner:.cyan} {wide_msg}"));
            bar.enable_steady_tick(Duration::from_millis(80));
        }
        let (phase, note, fetched) = Default::default();
        let now = Cell::new(Instant::now());
        Self { bar, phase, note, phase_began: now.clone(), written: now, fetched }
    }

    /// Repeats the latest line now and then, where there is no live one.
    pub async fn keep_alive(&self) -> Infallible {
        loop {
            tokio::time::sleep(PLAIN_EVERY / 10).await;
            self.write_plain(false);
        }
    }

    fn update(&self, line: &str, is_new: bool) {
        self.bar.set_message(plain(line));
        self.write_plain(is_new);
    }

    fn write_plain(&self, is_new: bool) {
        let line = self.bar.message();
        if self.bar.is_hidden() && !line.is_empty() && (is_new || self.written.get().elapsed() >= PLAIN_EVERY)
        {
            self.written.set(Instant::now());
            let so_far = self.phase_began.get().elapsed().as_secs();
            note(&if is_new { line } else { format!("{line} ({so_far} s so far)") });
        }
    }

    /// While a window is open the bar fills with time.
    fn restyle(&self, window: Option<Duration>) {
        let Some(window) = window else { return self.bar.set_style(style("{spinner:.cyan} {wide_msg}")) };
        let began = Instant::now();
        let fill = move |_: &indicatif::ProgressState, line: &mut dyn std::fmt::Write| {
            let done = (began.elapsed().div_duration_f64(window).min(1.0) * 24.0) as usize;
            let _ = write!(line, "{}{}", "━".repeat(done), "╌".repeat(24 - done));
        };
        self.bar.set_style(style("{spinner:.cyan} {window:.cyan} {wide_msg}").with_key("window", fill));
    }
}

impl sliceprof_client::Progress for Progress {
    fn say(&self, text: &str) {
        self.bar.suspend(|| note(text));
    }

    fn show(&self, view: &View) {
        if view.phase == Phase::Done {
            return;
        }
        let waiting = view.manifest.message.as_ref().filter(|_| view.phase < Phase::Finalizing);
        if self.note.replace(waiting.cloned()).as_ref() != waiting
            && let Some(waiting) = waiting
        {
            self.say(waiting);
        }
        let is_new = self.phase.replace(Some(view.phase)) != Some(view.phase);
        let window = view.manifest.window.as_ref().map(|window| Duration::from_millis(window.duration_ms));
        if is_new {
            self.phase_began.set(Instant::now());
            self.restyle(window.filter(|_| matches!(view.phase, Phase::Recording | Phase::Probing)));
        }
        self.update(&describe(view, window.unwrap_or_default()), is_new);
    }

    fn fetched(&self, bytes: usize) {
        self.fetched.set(self.fetched.get() + bytes as u64);
        self.update(&format!("fetching: {}", HumanBytes(self.fetched.get())), false);
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner())
}

fn describe(view: &View, window: Duration) -> String {
    let Tally { expected, ready, armed, spooled, captured, failed, bytes, .. } = view.tally;
    let (id, window, hosts) = (&view.manifest.id, human(window), expected.saturating_sub(failed));
    let (exporting, size) = (ready + armed, HumanBytes(bytes));
    match view.phase {
        Phase::Pending => format!("capture {id}: finding the hosts"),
        Phase::Preparing => format!("preparing: {ready} of {expected} hosts ready"),
        Phase::Probing => format!("probing one host for {window} to learn the step time"),
        Phase::Recording if matches!(view.spec.length, Length::OpenEnded(_)) => {
            format!("recording {hosts} of {expected} hosts until capture {id} is stopped, at most {window}")
        }
        Phase::Recording => format!("recording {hosts} of {expected} hosts for {window}"),
        Phase::Delivering => {
            // Stacks have their finding before they are stored.
            let finding = view.manifest.finding.as_ref().map(|it| format!(". {it}")).unwrap_or_default();
            format!(
                "delivering: {exporting} exporting, {spooled} uploading, {captured} stored, {size}{finding}"
            )
        }
        Phase::Cancelling => "cancelling: releasing the profilers".into(),
        Phase::Finalizing | Phase::Done => "writing the manifest".into(),
    }
}
