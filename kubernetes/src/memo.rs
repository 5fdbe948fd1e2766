//! Remembers the API server's answers for a short while. Those who ask the same thing at once share one request.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

const MAX_ANSWERS: usize = 32_768;

pub struct Memo<K, V> {
    life: Duration,
    inner: Mutex<Inner<K, V>>,
}

struct Inner<K, V> {
    answers: HashMap<K, (Instant, Arc<OnceCell<V>>)>,
    swept: Instant,
}

impl<K: Eq + Hash, V: Clone> Memo<K, V> {
    pub fn new(life: Duration) -> Self {
        Self { life, inner: Mutex::new(Inner { answers: HashMap::new(), swept: Instant::now() }) }
    }

    /// Awaits `ask` only if there is no fresh answer. An error is not remembered.
    pub async fn get<E>(&self, key: K, ask: impl Future<Output = Result<V, E>>) -> Result<V, E> {
        self.cell(key).get_or_try_init(|| ask).await.cloned()
    }

    /// Forgets the answer for `key` if it is older than `age` and `is_wanting`.
    pub fn doubt(&self, key: &K, age: Duration, is_wanting: impl FnOnce(&V) -> bool) {
        let answers = &mut self.inner.lock().answers;
        if answers
            .get(key)
            .is_some_and(|(asked, cell)| asked.elapsed() >= age && cell.get().is_some_and(is_wanting))
        {
            answers.remove(key);
        }
    }

    fn cell(&self, key: K) -> Arc<OnceCell<V>> {
        let mut inner = self.inner.lock();
        if inner.answers.len() >= MAX_ANSWERS {
            inner.answers.clear();
        } else if inner.swept.elapsed() > self.life {
            inner.answers.retain(|_, (asked, _)| asked.elapsed() < self.life);
            inner.swept = Instant::now();
        }
        let fresh = || (Instant::now(), Arc::default());
        let answer = inner.answers.entry(key).or_insert_with(fresh);
        if answer.0.elapsed() >= self.life {
            *answer = fresh();
        }
        answer.1.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_answer_is_kept_until_it_is_doubted_and_an_error_never() {
        let memo = Memo::new(Duration::from_secs(3600));
        let ask = async |answer: Result<u8, ()>| memo.get("key", async { answer }).await;
        assert_eq!([ask(Err(())).await, ask(Ok(1)).await, ask(Ok(2)).await], [Err(()), Ok(1), Ok(1)]);
        memo.doubt(&"key", Duration::ZERO, |answer| *answer == 1);
        assert_eq!(ask(Ok(3)).await, Ok(3));
    }

    #[tokio::test]
    async fn an_old_answer_is_asked_for_again() {
        let memo = Memo::new(Duration::ZERO);
        for answer in [1, 2] {
            assert_eq!(memo.get("key", async { Ok::<_, ()>(answer) }).await, Ok(answer));
        }
    }
}
