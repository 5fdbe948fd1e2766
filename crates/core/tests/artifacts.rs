use serde_json::{from_value, json, to_value};
use sliceprof_core::artifact::{Artifacts, Format};

#[test]
fn a_manifest_without_the_list_reads_as_one_with_it_and_is_written_as_it_was() {
    let file = json!({"file": "w.nsys-rep", "bytes": 7, "sha256": "ab"});
    let urls = json!({"bytes": 9, "files": ["gs://b/a.xplane.pb", "gs://b/a.json"]});
    let lists = [
        json!([{"format": "nsys-rep", "file": "w.nsys-rep", "bytes": 7, "sha256": "ab"}]),
        json!([{"format": "xspace", "url": "gs://b/a.xplane.pb"}, {"format": "other", "url": "gs://b/a.json"}]),
    ];
    for (mut fields, list) in [file, urls].into_iter().zip(lists) {
        let read: Artifacts = from_value(fields.clone()).unwrap();
        assert_eq!(to_value(Vec::from_iter(read.iter())).unwrap(), list);
        assert_eq!(to_value(&read).unwrap(), fields);
        fields["artifacts"] = list;
        assert_eq!(to_value(from_value::<Artifacts>(fields.clone()).unwrap()).unwrap(), fields);
    }
}

#[test]
fn the_stated_format_outranks_the_name_and_a_later_one_still_opens() {
    let read: Artifacts =
        from_value(json!({"artifacts": [{"format": "holotrace", "file": "w.xplane.pb"}]})).unwrap();
    assert_eq!(read.in_session().unwrap().format, Format::Other);
}
