//! Caches of the API server's answers. Concurrent lookups of one key share a request, and errors are not cached.

use std::hash::Hash;
use std::time::{Duration, Instant};

use moka::Expiry;
use moka::future::Cache;

const MAX_ENTRIES: u64 = 32_768;

pub fn with_ttl<K, V>(ttl: Duration) -> Cache<K, V>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    Cache::builder().max_capacity(MAX_ENTRIES).time_to_live(ttl).build()
}

/// `None` expires after `negative_ttl`, because what was not found may be about to exist.
pub fn with_negative_ttl<K, V>(ttl: Duration, negative_ttl: Duration) -> Cache<K, Option<V>>
where
    K: Hash + Eq + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    struct Ttls(Duration, Duration);
    impl<K, V> Expiry<K, Option<V>> for Ttls {
        fn expire_after_create(&self, _: &K, value: &Option<V>, _: Instant) -> Option<Duration> {
            Some(if value.is_some() { self.0 } else { self.1 })
        }
    }
    Cache::builder().max_capacity(MAX_ENTRIES).expire_after(Ttls(ttl, negative_ttl)).build()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn what_was_not_found_is_looked_up_again_and_what_was_found_is_not() {
        let cache = with_negative_ttl(Duration::from_secs(3600), Duration::ZERO);
        let look_up = async |answer| cache.get_with("key", async { answer }).await;
        assert_eq!(
            [look_up(None).await, look_up(Some(1)).await, look_up(Some(2)).await],
            [None, Some(1), Some(1)]
        );
    }
}
