//! A map from metadata ids, which is asked once or more for every event.

use std::collections::HashMap;

/// Writers count ids up from 1, so these are looked up by index. Others are fingerprints.
const DENSE: usize = 1 << 20;

#[derive(Debug)]
pub struct IdMap<T> {
    entries: Vec<(i64, T)>,
    /// Ids below this are in `dense`.
    dense_ids: usize,
    dense: Vec<u32>,
    sparse: HashMap<i64, usize>,
}

impl<T> Default for IdMap<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), dense_ids: DENSE, dense: Vec::new(), sparse: HashMap::new() }
    }
}

impl<T> IdMap<T> {
    /// Its index stays in proportion to `count`, however high the ids are.
    pub(super) fn for_about(count: usize) -> Self {
        Self { dense_ids: DENSE.min(1024 + 8 * count), ..Self::default() }
    }

    pub fn insert(&mut self, id: i64, value: T) {
        if let Some((_, old)) = self.slot(id).and_then(|slot| self.entries.get_mut(slot)) {
            *old = value;
            return;
        }
        match usize::try_from(id) {
            Ok(index) if index < self.dense_ids => {
                self.dense.resize(self.dense.len().max(index + 1), u32::MAX);
                self.dense[index] = self.entries.len() as u32;
            }
            _ => drop(self.sparse.insert(id, self.entries.len())),
        }
        self.entries.push((id, value));
    }

    #[inline]
    pub fn get(&self, id: i64) -> Option<&T> {
        self.entries.get(self.slot(id)?).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (i64, &T)> {
        self.entries.iter().map(|(id, value)| (*id, value))
    }

    #[inline]
    fn slot(&self, id: i64) -> Option<usize> {
        match usize::try_from(id) {
            Ok(index) if index < self.dense_ids => self.dense.get(index).map(|slot| *slot as usize),
            _ => self.sparse.get(&id).copied(),
        }
    }
}

impl IdMap<String> {
    pub fn id_of(&self, name: &str) -> Option<i64> {
        self.iter().find(|(_, known)| *known == name).map(|(id, _)| id)
    }
}
