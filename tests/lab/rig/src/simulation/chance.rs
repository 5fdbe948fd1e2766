//! Takes chance out of a run, with no help from the product: its random numbers, and the timing of its threads.

use std::cell::RefCell;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::runtime::{Builder, Runtime};

thread_local! {
    static ENTROPY: RefCell<Option<SmallRng>> = const { RefCell::new(None) };
}

/// Replaces the C library's. `rand`, the order of a `HashMap` and the choices of `select!` are all seeded from it.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, _flags: u32) -> isize {
    if length == 0 {
        return 0;
    }
    let mut bytes = vec![0; length];
    ENTROPY.with_borrow_mut(|entropy| match entropy {
        Some(seeded) => seeded.fill(&mut bytes[..]),
        None => std::fs::File::open("/dev/urandom").unwrap().read_exact(&mut bytes).unwrap(),
    });
    // SAFETY: the caller gives room for `length` bytes.
    unsafe { buffer.copy_from_nonoverlapping(bytes.as_ptr(), length) };
    length.cast_signed()
}

/// A runtime on paused time that does the same for the same seed.
///
/// It must be the first on its thread, whose generators are seeded only once, and the first in its process, since
/// tokio mixes a count of its runtimes into their seeds.
pub fn runtime(seed: u64) -> Runtime {
    ENTROPY.set(Some(SmallRng::seed_from_u64(!seed)));
    // `backon` takes its jitter from here.
    fastrand::seed(seed);
    let pool = Arc::new(Pool::default());
    let step = |step: fn(&Pool)| {
        let pool = pool.clone();
        move || step(&pool)
    };
    let announce = step(Pool::announce);
    Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .max_blocking_threads(1)
        .thread_keep_alive(Duration::ZERO)
        // Of the hooks, only this one runs on the thread that calls `spawn_blocking`.
        .thread_name_fn(move || {
            announce();
            "blocking".into()
        })
        .on_thread_start(step(Pool::wait_for_turn))
        .on_thread_park(step(Pool::drain))
        .on_thread_stop(step(Pool::finish))
        .build()
        .unwrap()
}

/// The thread for `spawn_blocking` takes turns with the runtime's: it works only when no task can.
#[derive(Default)]
struct Pool {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default, PartialEq)]
enum State {
    #[default]
    Empty,
    Waiting,
    Working,
}

impl Pool {
    fn announce(&self) {
        *self.state.lock() = State::Waiting;
    }

    fn wait_for_turn(&self) {
        self.changed.wait_while(&mut self.state.lock(), |state| *state != State::Working);
    }

    fn drain(&self) {
        let mut state = self.state.lock();
        if *state == State::Waiting {
            *state = State::Working;
            self.changed.notify_all();
            self.changed.wait_while(&mut state, |state| *state != State::Empty);
        }
    }

    fn finish(&self) {
        *self.state.lock() = State::Empty;
        self.changed.notify_all();
    }
}
