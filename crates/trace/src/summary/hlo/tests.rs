use std::collections::BTreeMap;
use std::io::Cursor;

use proptest::prelude::*;

use super::*;
use crate::wire::{delimited, number, put_varint};

/// The metadata plane that JAX 0.10.2 wrote for one program of four CPU processes, on the mesh
/// `[[4096, 0], [6144, 2048]]` with axes `a` and `b`: a `psum` over each axis, a `ppermute` along the
/// whole mesh and one back, and a product of matrices that XLA partitioned.
const SHUFFLED_MESH: &[u8] = include_bytes!("../../../fixtures/shuffled-mesh.xplane.pb");

fn read(bytes: &[u8], program: u64) -> Collectives {
    let Ok((mut trace, contents)) = Trace::open(Box::new(Cursor::new(bytes))) else {
        return Collectives::default();
    };
    let Some((_, module)) = modules(&mut trace, &contents, |id| id == program).unwrap().pop() else {
        return Collectives::default();
    };
    let wanted = ["op".into()].into();
    unless_malformed(ops::read(&mut trace.source, module.clone(), &wanted, Device::Gpu)).unwrap();
    unless_malformed(Collectives::read(&mut trace.source, module)).unwrap()
}

/// Each group's sorted devices, in sorted order.
fn groups(collectives: &Collectives, op: &str) -> Vec<Vec<i64>> {
    let mut by_key = BTreeMap::<_, Vec<_>>::new();
    let mut devices: Vec<_> = collectives.assignment.positions.keys().copied().collect();
    devices.sort_unstable();
    for device in devices {
        if let Some(group) = collectives.group(op, device) {
            by_key.entry((group.key, group.size)).or_default().push(device);
        }
    }
    assert!(by_key.iter().all(|((_, size), members)| *size as usize == members.len()));
    let mut groups: Vec<_> = by_key.into_values().collect();
    groups.sort();
    groups
}

fn nested(field: u64, parts: &[&[u8]]) -> Vec<u8> {
    delimited(field, &parts.concat())
}

fn packed(field: u64, values: &[u64]) -> Vec<u8> {
    let mut bytes = Vec::new();
    values.iter().for_each(|value| put_varint(&mut bytes, *value));
    delimited(field, &bytes)
}

fn listed(field: u64, groups: &[&[u64]]) -> Vec<u8> {
    groups.iter().flat_map(|ids| nested(field, &[&packed(1, ids)])).collect()
}

fn op(name: &str, opcode: &str, fields: &[&[u8]]) -> Vec<u8> {
    nested(2, &[&nested(1, &[name.as_bytes()]), &nested(2, &[opcode.as_bytes()]), &fields.concat()])
}

fn permute(pairs: &[[u64; 2]]) -> Vec<u8> {
    let pairs: Vec<_> =
        pairs.iter().flat_map(|[a, b]| nested(52, &[&number(1, *a), &number(2, *b)])).collect();
    op("op", "collective-permute", &[&number(26, 1), &pairs])
}

/// A program whose devices are numbered in the order of their flattened ids.
fn program(replicas: u64, partitions: u64, computations: &[&[u8]]) -> Collectives {
    let column =
        |partition| (0..replicas).map(|replica| replica * partitions + partition).collect::<Vec<_>>();
    let assignment: Vec<_> = (0..partitions).flat_map(|partition| listed(3, &[&column(partition)])).collect();
    let computations: Vec<_> = computations.iter().flat_map(|fields| nested(3, &[fields])).collect();
    let proto = nested(6, &[&nested(1, &[&computations, &nested(15, &[&assignment])])]);
    let metadata = nested(2, &[&nested(2, &[b"jit_step(7)"]), &nested(5, &[&number(1, 1), &proto])]);
    let fields = nested(4, &[&number(1, 1), &metadata]);
    read(&crate::xspace::build::plane("/host:metadata", &fields, &[], &["Hlo Proto"]), 7)
}

#[test]
fn the_groups_of_a_real_program_follow_its_shuffled_mesh() {
    let known = read(SHUFFLED_MESH, 0);
    let (along_a, along_b) = ([[0, 2048], [4096, 6144]], [[0, 4096], [2048, 6144]]);
    assert_eq!(known.devices(), 4);
    assert_eq!(groups(&known, "all-reduce.1"), along_a);
    assert_eq!(groups(&known, "psum.15"), along_b);
    assert_eq!(groups(&known, "all-gather"), along_b, "written as mesh axes");
    assert_eq!(known.stage("psum.15", 0), None);
    for op in ["ppermute.6", "ppermute.7"] {
        assert_eq!([4096, 0, 6144, 2048].map(|device| known.stage(op, device).unwrap()), [0, 1, 2, 3]);
    }
    assert_eq!(read(SHUFFLED_MESH, 1).devices(), 0);
}

#[test]
fn a_real_tpu_trace_gives_iota_groups_and_the_ids_of_its_cores() {
    let Some(folder) = std::env::var_os("SLICEPROF_TRACES") else {
        return eprintln!("skipped: SLICEPROF_TRACES is not set");
    };
    let bytes = std::fs::read(std::path::Path::new(&folder).join("tpu-v6e-inference.xplane.pb")).unwrap();
    // The op's own text says `replica_groups=[4,2]<=[2,4]T(1,0)`.
    assert_eq!(groups(&read(&bytes, 9646411105960254074), "all-reduce"), [[0, 4], [1, 5], [2, 6], [3, 7]]);
    let (mut trace, Contents { planes, .. }) = Trace::open(Box::new(Cursor::new(bytes))).unwrap();
    let ids: Vec<_> = planes.iter().filter_map(|plane| tpu_device_id(&mut trace, plane).unwrap()).collect();
    assert_eq!(ids, [4, 5, 6, 7]);
}

#[test]
fn ids_mean_replicas_or_partitions_as_the_op_says() {
    let (channel, global, pair) = (number(26, 1), number(71, 1), listed(49, &[&[0, 1]]));
    let of = |opcode, fields: &[&[u8]]| groups(&program(2, 3, &[&op("op", opcode, fields)]), "op");
    assert_eq!(of("all-reduce", &[&pair]), [[0, 3], [1, 4], [2, 5]]);
    assert_eq!(of("all-reduce", &[&pair, &channel]), [[0, 1, 2, 3, 4, 5]]);
    assert_eq!(of("all-reduce", &[&pair, &channel, &global]), [[0, 1]]);
    assert_eq!(of("all-to-all", &[&pair, &channel]), [[0, 1], [3, 4]]);
    assert_eq!(of("all-to-all", &[&channel]), [[0, 1, 2], [3, 4, 5]]);
    assert!(of("all-reduce", &[&listed(49, &[&[0, 2]])]).is_empty(), "there is no third replica");
}

#[test]
fn part_of_a_mesh_axis_makes_groups() {
    let mesh = nested(1, &[&nested(1, &[&number(2, 8)])]);
    let middle = nested(2, &[&nested(2, &[&number(1, 2), &number(2, 2)])]);
    let gather = op("op", "all-gather", &[&number(71, 1), &nested(93, &[&mesh, &middle])]);
    assert_eq!(groups(&program(1, 8, &[&gather]), "op"), [[0, 2], [1, 3], [4, 6], [5, 7]]);
}

#[test]
fn a_ring_has_the_same_stages_in_both_directions() {
    for pairs in [[[0, 2], [2, 4], [4, 0], [3, 1]], [[2, 0], [4, 2], [0, 4], [1, 3]]] {
        let known = program(1, 6, &[&permute(&pairs)]);
        assert_eq!(groups(&known, "op"), [vec![0, 2, 4], vec![1, 3]]);
        assert_eq!([0, 2, 4, 1, 3].map(|device| known.stage("op", device).unwrap()), [0, 1, 2, 0, 1]);
    }
}

#[test]
fn the_end_of_an_asynchronous_op_has_the_members_of_its_start_however_large_the_program() {
    let halves = [number(71, 1), listed(49, &[&[0, 1], &[2, 3]])].concat();
    let wrapped = [op("inner", "reduce-scatter", &[&halves]), number(5, 9)].concat();
    let entry = [
        op("weights", "constant", &[&nested(8, &[&vec![1; 3 << 20]])]),
        op("a-start", "all-gather-start", &[&number(35, 1), &halves]),
        op("b-start", "async-start", &[&number(35, 2), &packed(38, &[9])]),
        op("a-done", "all-gather-done", &[&number(35, 3), &packed(36, &[1])]),
        op("b-done", "async-done", &[&number(35, 4), &packed(36, &[2])]),
        op("copy-done", "copy-done", &[&number(35, 5), &packed(36, &[8])]),
    ];
    let known = program(1, 4, &[&wrapped, &entry.concat()]);
    assert_eq!(groups(&known, "a-done"), [[0, 1], [2, 3]]);
    assert_eq!(groups(&known, "b-done"), [[0, 1], [2, 3]]);
    assert_eq!(known.group("copy-done", 0), None);
}

fn small_or_huge() -> impl Strategy<Value = Vec<u64>> {
    prop::collection::vec(prop_oneof![9 => 0..5_u64, 1 => any::<u64>()], 0..5)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn damaged_hlo_does_not_panic(at in 0..SHUFFLED_MESH.len(), byte: u8) {
        let mut bytes = SHUFFLED_MESH.to_vec();
        bytes[at] = byte;
        groups(&read(&bytes, 0), "all-gather");
    }

    #[test]
    fn groups_that_make_no_sense_do_not_panic(a in small_or_huge(), b in small_or_huge(), size in 0..5_u64) {
        let axes: Vec<_> = a.iter().flat_map(|size| nested(1, &[&number(2, *size)])).collect();
        let part = |n: &u64| nested(2, &[&number(1, size), &nested(2, &[&number(1, *n), &number(2, size)])]);
        let lists = [
            nested(92, &[&number(2, size), &packed(3, &a), &packed(4, &b)]),
            nested(93, &[&nested(1, &[&axes]), &b.iter().flat_map(part).collect::<Vec<_>>()]),
            listed(49, &[&a, &b]),
        ];
        for list in lists {
            groups(&program(2, 4, &[&op("op", "all-reduce", &[&number(71, 1), &list])]), "op");
        }
        groups(&program(2, 4, &[&permute(&a.iter().zip(&b).map(|(a, b)| [*a, *b]).collect::<Vec<_>>())]), "op");
    }
}
