//! Every tuned number of the ledger. Limits that only bound memory stand beside what they bound.

use std::time::Duration;

// Reports

/// Ranks report this often, unless the job is so large that the coordinator would get over 1,000 reports a second.
pub const REPORT_INTERVAL: Duration = Duration::from_millis(500);
/// A rank is gone once it has missed three reports, and this long has passed.
pub const SILENCE: Duration = Duration::from_secs(5);
/// The mean time between two looks of the hook, as python/sliceprof/hook/link.py has it.
pub const LOOK_INTERVAL: Duration = Duration::from_millis(40);

// Pace

/// A completion is seen up to one look late, so steps are timed in laps of many looks.
pub const LAP: Duration = Duration::from_millis(500);
/// The pace is that of the last laps: enough that a pause cannot move their median.
pub const PACE_LAPS: usize = 15;
/// A lap that is further from the median held something other than steps.
pub const LAP_TOLERANCE: f64 = 1.3;
/// What happens in this many laps in a row counts as usual for the job.
pub const HABIT_LAPS: usize = 3;
/// A loop of fewer steps may be part of start-up.
pub const ESTABLISHED_STEPS: u64 = 10;

// Stalls and pauses

/// Steps vary, so a job has stalled only once this many are overdue.
pub const STALL_STEPS: u32 = 3;
/// Hosts start at their own pace, so a job with no step time yet gets this multiple of `--stall-after`.
pub const START_UP_FACTOR: u32 = 2;
/// A shorter pause is within the noise of a busy host.
pub const MIN_PAUSE: Duration = Duration::from_millis(300);
/// A wait that names nobody is worth an incident only if it is longer.
pub const MIN_WAIT: Duration = Duration::from_secs(2);

// Slowdowns

/// The usual pace is that of the quickest block of laps. Blocks grow from the first size to the second, so that a
/// job that creeps from its start is caught, and a few quick seconds later on set no standard.
pub const BLOCK_LAPS: (usize, usize) = (5, 120);
/// A step of microseconds doubles whenever its thread is descheduled.
pub const MIN_DELAY: Duration = Duration::from_millis(1);
/// A rank's host is the cause of a slowdown if it holds its devices up for this share of the added time.
pub const EXPLAINED_SHARE: f64 = 0.75;

// Findings

/// Findings describe this much of the latest training.
pub const FINDING_SPAN: Duration = Duration::from_secs(60);
/// A smaller share of the time is not worth a finding.
pub const MIN_SHARE: f64 = 0.1;
/// Shares are sampled. Among thousands of ranks, one is several standard errors out by chance.
pub const STANDARD_ERRORS: f64 = 5.0;
/// Memory leaks if its lowest level has risen steadily through this many spans of this length.
pub const MEMORY_SPANS: (usize, Duration) = (5, Duration::from_secs(10));
/// Every allocator's heap creeps up. That matters only if memory would run out this soon.
pub const MEMORY_HORIZON: Duration = Duration::from_secs(12 * 3600);

// Ends

/// Ends that are closer cannot be put in order.
pub const SAME_END: Duration = Duration::from_millis(300);
/// After a rank has died, the time for the ranks that died with it to say so.
pub const END_SETTLES: Duration = Duration::from_secs(1);
/// A scheduler tells a job's ranks to end within this of each other.
pub const STOP_SPREAD: Duration = Duration::from_secs(30);
