//! The reference clock, on which windows are planned and deadlines kept.
//!
//! It is the wall clock, except that it takes no step while a capture holds it steady: agents have measured their
//! offsets against it. It catches up with the wall clock when the last hold ends.

use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use sliceprof_core::RefInstant;
use sliceprof_core::time::WallClock;
use tokio::time::Instant;

/// Two readings of the monotonic clock this close show that nothing came between them.
const UNINTERRUPTED: Duration = Duration::from_millis(1);

pub struct Clock {
    wall: WallClock,
    held: Mutex<Weak<Steady>>,
}

/// The same moment on both clocks.
pub struct Steady(RefInstant, Instant);

impl Clock {
    pub fn new(wall: WallClock) -> Self {
        Self { wall, held: Mutex::default() }
    }

    fn now(&self) -> RefInstant {
        let wall = RefInstant::from(self.wall.now());
        let Some(held) = self.held.lock().upgrade() else { return wall };
        let steady = held.0 + held.1.elapsed();
        if wall.since(steady).max(steady.since(wall)) > WallClock::MIN_STEP { steady } else { wall }
    }

    fn hold(&self) -> Arc<Steady> {
        let mut held = self.held.lock();
        let steady = held.upgrade().unwrap_or_else(|| {
            let read = || (Instant::now(), self.wall.now());
            let clean = (0..10).map(|_| read()).find(|(before, _)| before.elapsed() < UNINTERRUPTED);
            let (monotonic, wall) = clean.unwrap_or_else(read);
            Arc::new(Steady(wall.into(), monotonic))
        });
        *held = Arc::downgrade(&steady);
        steady
    }
}

pub fn now() -> RefInstant {
    with_clock(Clock::now)
}

/// Keeps [`now`] from stepping for as long as the result lives.
pub fn hold_steady() -> Arc<Steady> {
    with_clock(Clock::hold)
}

fn with_clock<T>(read: fn(&Clock) -> T) -> T {
    static SYSTEM: LazyLock<Clock> = LazyLock::new(|| Clock::new(WallClock::new(SystemTime::now)));
    #[cfg(feature = "rig")]
    if let Some(value) = RIG_CLOCK.with_borrow(|clock| clock.as_ref().map(read)) {
        return value;
    }
    read(&SYSTEM)
}

#[cfg(feature = "rig")]
thread_local! {
    pub static RIG_CLOCK: std::cell::RefCell<Option<Clock>> = const { std::cell::RefCell::new(None) };
}
