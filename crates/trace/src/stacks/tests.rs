use super::*;

fn frame(function: &str, file: &str) -> Frame {
    Frame { function: function.into(), file: file.into(), line: 7 }
}

#[test]
fn the_largest_process_gives_a_file_that_reads_and_a_summary_that_the_link_takes() {
    let frames = |thread| {
        let frame =
            |depth| frame(&format!("{thread}{}", "\"é".repeat(99)), &format!("{depth}\n").repeat(300));
        (0..300).map(frame).collect::<Vec<_>>()
    };
    let installed = |thread: usize| {
        let mut frames = frames(thread);
        frames[0].file += "/site-packages/a.py";
        frames
    };
    let thread = |id: usize| Thread {
        name: Some("n".repeat(999)),
        is_stepping: id == 99,
        frames: installed(id),
        ..Thread::default()
    };
    let failure = Some(Failure { frames: frames(0), ..Failure::default() });
    let threads = (0..100).map(thread).collect();
    let stacks = Stacks { format: Stacks::FORMAT, threads, failure, ..Stacks::default() }.bounded();

    assert_eq!(Stacks::read(&stacks.to_json()[..]).unwrap(), stacks);
    assert_eq!((stacks.omitted_threads, stacks.threads[0].omitted_frames), (36, 172));
    let summary = stacks.summary();
    assert!(summary.threads[0].is_stepping && summary.to_json().len() < 64 << 10);
    assert_eq!(summary.clone().summary(), summary);
}

#[test]
fn later_fields_and_values_are_passed_over_and_a_later_format_is_refused() {
    let later = br#"{"format": 1, "state": "frozen", "new": 1, "threads": [{"activity": "flying"}]}"#;
    let stacks = Stacks::read(&later[..]).unwrap();
    assert_eq!((stacks.state, stacks.threads[0].activity), (ProcessState::Unknown, Activity::Unknown));

    let refusal = |json: &str| Stacks::read(json.as_bytes()).unwrap_err().to_string();
    assert!(refusal(r#"{"format": 2}"#).ends_with("upgrade"));
    assert!(refusal("{}").contains("no format"));
    assert!(refusal(r#"{"format": 1, "thr"#).contains("damaged"));
}

#[test]
fn the_own_frame_is_the_jobs_even_where_the_job_is_installed() {
    let mut frames = vec![
        frame("recv", "/usr/lib/python3.11/socket.py"),
        frame("get", "/usr/lib/python3.11/site-packages/urllib3/__init__.py"),
        frame("fetch", "/usr/lib/python3.11/site-packages/trainer/data.py"),
        frame("<module>", "/usr/bin/train"),
    ];
    assert_eq!(own_frame(&frames).unwrap().to_string(), "fetch (data.py:7)");
    assert_eq!(frames[1].to_string(), "get (urllib3/__init__.py:7)");
    frames[3] = frame("main", "/home/job/train.py");
    assert_eq!(own_frame(&frames).unwrap().function, "main");
}
