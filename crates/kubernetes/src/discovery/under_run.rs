//! Holds the processes that `sliceprof run` declares against the pods that their workload should have.

use std::collections::HashMap;

use sliceprof_core::capture::ExpectedTarget;

use super::slots::Host;

/// Says which pod an absent rank may be in, and adds a `missing` target for each process that JAX's size leaves out.
pub fn account_for_pods(targets: &mut Vec<ExpectedTarget>, hosts: &[Host]) {
    let mut present = HashMap::<&str, usize>::new();
    for target in targets.iter().filter(|target| target.missing.is_none()) {
        *present.entry(target.agent.trim_end_matches(|c| c != '_')).or_default() += 1;
    }
    let mut absent = Vec::new();
    let mut is_any_in_a_pod = false;
    for host in hosts {
        let found = host.pod.as_ref().and_then(|pod| present.get(&*pod.run_agent_prefix())).map_or(0, |n| *n);
        let wanted = host.pod.as_ref().map_or(1, |pod| pod.accelerator_containers.max(1));
        is_any_in_a_pod |= found > 0;
        absent.extend((found..wanted).map(|process| (host, process)));
    }
    if !is_any_in_a_pod {
        return;
    }
    let mut absent = absent.into_iter();
    // Only the runtime knows which rank is in which pod, so the pairs say no more than that both are absent.
    for (missing, (host, _)) in
        targets.iter_mut().filter_map(|target| target.missing.as_mut()).zip(&mut absent)
    {
        *missing = format!("no process has this rank now, and {}", state(host));
    }
    for ((host, process), rank) in absent.zip(targets.len() as u32..) {
        let name = if process == 0 { host.name.clone() } else { host.process_name(process) };
        let missing = Some(format!(
            "{}; JAX's ranks do not cover the workload, so choose them with hosts",
            state(host)
        ));
        targets.push(ExpectedTarget { name, rank, slice: host.slice, missing, ..ExpectedTarget::default() });
    }
}

fn state(host: &Host) -> String {
    match &host.pod {
        None => format!("the workload has no pod for {}", host.name),
        Some(pod) => pod.not_running.clone().unwrap_or_else(|| {
            format!(
                "a process of pod {name} is not connected under `sliceprof run` (see `kubectl logs -n {} {name}`)",
                pod.namespace,
                name = pod.name
            )
        }),
    }
}
