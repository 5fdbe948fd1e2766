//! Turns each of XLA's ways to write replica groups into one table of members.

use std::collections::{BTreeMap, HashMap};

/// Which device runs each partition of each replica.
#[derive(Debug, Default)]
pub(super) struct DeviceAssignment {
    pub replicas: usize,
    pub partitions: usize,
    /// XLA's flattened id, `replica * partitions + partition`, by global device id.
    pub positions: HashMap<i64, usize>,
}

/// By position in the device assignment. `None` for a device that takes no part.
pub(super) type Members = Vec<Option<Member>>;

#[derive(Debug, Clone, Copy)]
pub(super) struct Member {
    /// The lowest position in the group.
    pub first: u32,
    pub size: u32,
    /// Set only in a permute.
    pub stage: Option<u32>,
}

#[derive(Hash)]
pub(super) struct Groups {
    pub ids: Ids,
    pub list: List,
}

/// What the numbers in a list stand for: XLA's `CollectiveOpGroupMode`.
#[derive(Clone, Copy, Hash)]
pub(super) enum Ids {
    /// The groups repeat in each partition.
    Replicas,
    /// The groups repeat in each replica.
    Partitions,
    ReplicasWithAllPartitions,
    Flattened,
}

#[derive(Hash)]
pub(super) enum List {
    /// No groups at all means one group of everything.
    Listed(Vec<Vec<i64>>),
    Iota {
        size: i64,
        order: Iota,
    },
    Mesh(Mesh),
    /// The source and target of each transfer of a permute.
    Pairs(Vec<[i64; 2]>),
    Invalid,
}

/// The numbers from 0, reshaped and then transposed.
#[derive(Hash)]
pub(super) struct Iota {
    pub dimensions: Vec<i64>,
    pub permutation: Vec<i64>,
}

/// A group is the ids that differ only along some axes of a mesh.
#[derive(Default, Hash)]
pub(super) struct Mesh {
    pub sizes: Vec<i64>,
    /// The id at each point of the mesh. If empty, `order` gives it, or else it counts from 0.
    pub devices: Vec<i64>,
    pub order: Option<Iota>,
    pub grouped: Vec<(i64, Option<SubAxis>)>,
}

/// The middle factor of an axis that is split as `before * size * rest`.
#[derive(Clone, Copy, Hash)]
pub(super) struct SubAxis {
    pub before: i64,
    pub size: i64,
}

impl Groups {
    /// `None` if the groups do not fit the assignment.
    pub fn members(&self, assignment: &DeviceAssignment) -> Option<Members> {
        let DeviceAssignment { replicas, partitions, .. } = *assignment;
        // How many ids there are, how often the groups repeat, and the strides of both.
        let (ids, copies, id_stride, copy_stride) = match self.ids {
            Ids::Replicas | Ids::ReplicasWithAllPartitions => (replicas, partitions, partitions, 1),
            Ids::Partitions => (partitions, replicas, 1, partitions),
            Ids::Flattened => (replicas * partitions, 1, 1, 0),
        };
        let merged = matches!(self.ids, Ids::ReplicasWithAllPartitions);
        let staged = matches!(self.list, List::Pairs(_));
        let mut members = vec![None; replicas * partitions];
        for group in self.list.expand(ids)? {
            let lowest = group.iter().min()? * id_stride;
            for copy in 0..copies {
                let (first, size) = if merged {
                    (lowest, group.len() * copies)
                } else {
                    (lowest + copy * copy_stride, group.len())
                };
                for (id, stage) in group.iter().zip(0..) {
                    let member =
                        Member { first: first as u32, size: size as u32, stage: staged.then_some(stage) };
                    if members.get_mut(id * id_stride + copy * copy_stride)?.replace(member).is_some() {
                        return None;
                    }
                }
            }
        }
        Some(members)
    }
}

impl List {
    /// The groups, with every id below `ids`. Those of a permute are in order of stage.
    fn expand(&self, ids: usize) -> Option<Vec<Vec<usize>>> {
        match self {
            Self::Listed(groups) if groups.iter().all(Vec::is_empty) => Some(vec![(0..ids).collect()]),
            Self::Listed(groups) => groups.iter().map(|group| all_below(group, ids)).collect(),
            Self::Iota { size, order } => {
                Some(order.expand(ids)?.chunks(positive(*size)?).map(<[_]>::to_vec).collect())
            }
            Self::Mesh(mesh) => mesh.expand(ids),
            Self::Pairs(pairs) => paths(pairs, ids),
            Self::Invalid => None,
        }
    }
}

impl Iota {
    fn expand(&self, ids: usize) -> Option<Vec<usize>> {
        let (sizes, count) = shape(&self.dimensions, ids)?;
        let permutation = all_below(&self.permutation, sizes.len())?;
        if permutation.len() != sizes.len() {
            return None;
        }
        let mut order = vec![0];
        for axis in permutation.into_iter().filter(|axis| sizes[*axis] > 1) {
            let (size, stride) = (sizes[axis], sizes[axis + 1..].iter().product::<usize>());
            if order.len() * size > count {
                return None;
            }
            order = order.into_iter().flat_map(|id| (0..size).map(move |at| id + at * stride)).collect();
        }
        order.iter().all(|id| *id < count).then_some(order)
    }
}

impl Mesh {
    fn expand(&self, ids: usize) -> Option<Vec<Vec<usize>>> {
        let (sizes, count) = shape(&self.sizes, ids)?;
        let devices = match &self.order {
            _ if !self.devices.is_empty() => all_below(&self.devices, ids)?,
            Some(order) => order.expand(ids)?,
            None => (0..count).collect(),
        };
        let grouped = self.grouped.iter().map(|(axis, part)| {
            let axis = usize::try_from(*axis).ok()?;
            let whole = *sizes.get(axis)?;
            let (before, size) = match part {
                Some(part) => (positive(part.before)?, positive(part.size)?),
                None => (1, whole),
            };
            let rest = whole / before.checked_mul(size)?;
            (rest > 0).then(|| (rest * sizes[axis + 1..].iter().product::<usize>(), size))
        });
        let grouped = grouped.collect::<Option<Vec<_>>>()?;
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (point, id) in devices.iter().enumerate() {
            let corner = grouped.iter().fold(point, |at, (stride, size)| at - at / stride % size * stride);
            groups.entry(corner).or_default().push(*id);
        }
        (devices.len() == count).then(|| groups.into_values().collect())
    }
}

/// The chains and rings that a permute's pairs form, each in an order that ignores their direction.
fn paths(pairs: &[[i64; 2]], ids: usize) -> Option<Vec<Vec<usize>>> {
    let (mut next, mut previous) = (vec![None; ids], vec![None; ids]);
    for [source, target] in pairs {
        let (source, target) = (below(*source, ids)?, below(*target, ids)?);
        if next[source].replace(target).is_some() || previous[target].replace(source).is_some() {
            return None;
        }
    }
    let mut paths = Vec::new();
    // Chains come first, from their heads. What is left is rings, each met at its lowest id.
    let heads = (0..ids).filter(|id| previous[*id].is_none());
    for start in heads.chain(0..ids) {
        let mut path = vec![start];
        while let Some(id) = next[path[path.len() - 1]].take() {
            path.push(id);
        }
        match path[..] {
            [_] => continue,
            [first, .., last] if first > last => path.reverse(),
            [first, .., last] if first == last => {
                if path[1] > path[path.len() - 2] {
                    path.reverse();
                }
                path.pop();
            }
            _ => {}
        }
        paths.push(path);
    }
    Some(paths)
}

/// The sizes of some axes and their product, if that is at most `ids`.
fn shape(sizes: &[i64], ids: usize) -> Option<(Vec<usize>, usize)> {
    let sizes = sizes.iter().copied().map(positive).collect::<Option<Vec<_>>>()?;
    let count = sizes.iter().try_fold(1_usize, |count, size| count.checked_mul(*size))?;
    (count <= ids).then_some((sizes, count))
}

fn positive(number: i64) -> Option<usize> {
    usize::try_from(number).ok().filter(|number| *number > 0)
}

fn below(id: i64, limit: usize) -> Option<usize> {
    usize::try_from(id).ok().filter(|id| *id < limit)
}

fn all_below(ids: &[i64], limit: usize) -> Option<Vec<usize>> {
    ids.iter().map(|id| below(*id, limit)).collect()
}
