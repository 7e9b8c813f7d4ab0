//! What really happened, from the workloads themselves and from a watch of the API server. It never
//! asks farnode.
//!
//! Each run of a container holds a connection to the witness for as long as any of its processes
//! lives, so even a SIGKILL shows.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    io::{ErrorKind, Read},
    net::{TcpListener, TcpStream},
};

use farnode_kube::watch::Event;

use crate::harness::*;

struct Run {
    /// `None` once its process has ended.
    connection: Option<TcpStream>,
    /// Its pod's UID, then "term" if it was asked to end, or "done" if it ended by itself.
    said: String,
}

impl Run {
    fn uid(&self) -> &str {
        self.said.split_once('\n').map_or("", |(uid, _)| uid)
    }
}

#[derive(Default)]
struct Track {
    last: Value,
    /// The pod was deleted before it had ended, as far as the watch has shown. A later deletion
    /// excuses no stop.
    unwanted: bool,
    gone: bool,
}

pub struct Witness {
    listener: TcpListener,
    runs: Vec<Run>,
    pods: HashMap<String, Track>,
    /// The UIDs that a list under way has held so far.
    listed: HashSet<String>,
    /// The UID of the pod that each container ID was first seen in.
    containers: HashMap<String, String>,
    /// UIDs that the test has deleted by force.
    pub forced: HashSet<String>,
    violations: BTreeSet<String>,
}

fn is_terminal(pod: &Value) -> bool {
    ["Succeeded", "Failed"].contains(&phase(pod))
}

impl Witness {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self {
            listener,
            runs: Vec::new(),
            pods: HashMap::new(),
            listed: HashSet::new(),
            containers: HashMap::new(),
            forced: HashSet::new(),
            violations: BTreeSet::new(),
        }
    }

    /// A container that works for so many seconds, and takes a moment to stop.
    pub fn container(&self, seconds: u32) -> Value {
        let port = self.listener.local_addr().unwrap().port();
        let script = format!(
            "trap 'echo term >&3; sleep 1; exit 0' TERM; echo -n $POD_UID >/dev/termination-log
             exec 3<>/dev/tcp/127.0.0.1/{port}; echo $POD_UID >&3
             sleep {seconds} & wait; echo done >&3"
        );
        let env =
            json!([{"name": "POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}}]);
        json!({
            "name": "main",
            "image": "none",
            "command": ["bash", "-c", script],
            "env": env,
            "envFrom": [{"secretRef": {"name": "shared"}}],
        })
    }

    /// Takes in all that the workloads have said up to this instant.
    pub fn listen(&mut self) {
        while let Ok((connection, _)) = self.listener.accept() {
            connection.set_nonblocking(true).unwrap();
            self.runs.push(Run {
                connection: Some(connection),
                said: String::new(),
            });
        }
        for Run { connection, said } in &mut self.runs {
            connection.take_if(|open| {
                !open
                    .read_to_string(said)
                    .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
            });
        }
    }

    /// The UIDs of the pods that have a process.
    pub fn alive(&mut self) -> BTreeSet<String> {
        self.listen();
        self.runs
            .iter()
            .filter(|run| run.connection.is_some())
            .map(|run| run.uid().to_owned())
            .collect()
    }

    pub fn has_seen_end(&self, uid: &str) -> bool {
        self.pods
            .get(uid)
            .is_some_and(|track| is_terminal(&track.last))
    }

    /// Whether any pod on the node has run to its end and succeeded.
    pub fn has_seen_success_on(&self, node: &str) -> bool {
        let done = self.runs.iter().filter(|run| run.said.contains("done"));
        done.filter_map(|run| self.pods.get(run.uid()))
            .any(|track| {
                track.last["spec"]["nodeName"] == node && phase(&track.last) == "Succeeded"
            })
    }

    pub fn run_count(&self) -> usize {
        self.runs.len()
    }

    pub fn see(&mut self, event: Event<Value>) {
        match event {
            Event::Listing => self.listed.clear(),
            Event::Applied(pod) => self.note(pod, false),
            Event::Deleted(pod) => self.note(pod, true),
            Event::Listed => {
                let missed = self
                    .pods
                    .iter()
                    .filter(|(uid, track)| !track.gone && !self.listed.contains(*uid));
                Vec::from_iter(missed.map(|(_, track)| track.last.clone()))
                    .into_iter()
                    .for_each(|pod| self.note(pod, true));
            }
            Event::Watching | Event::Failed(_) => {}
        }
    }

    fn note(&mut self, pod: Value, gone: bool) {
        let uid = uid_of(&pod).to_owned();
        let mut broken = Vec::new();
        if gone && !self.forced.contains(&uid) && self.alive().contains(&uid) {
            broken.push("left the API while its process ran");
        }
        let track = self.pods.entry(uid.clone()).or_default();
        if is_terminal(&track.last) && phase(&track.last) != phase(&pod) {
            broken.push("changed its terminal phase");
        }
        let container = &pod["status"]["containerStatuses"][0];
        let id = text(&container["containerID"]);
        let message = text(&container["state"]["terminated"]["message"]);
        let id_is_anothers =
            !id.is_empty() && *self.containers.entry(id.to_owned()).or_insert(uid.clone()) != uid;
        if id_is_anothers
            || (message.len() == uid.len() && !message.contains(' ') && message != uid)
        {
            broken.push("got the status of another UID");
        }
        if pod["status"]["reason"] == "ProviderLostPod" && pod["spec"]["nodeName"] == "near" {
            broken.push("was lost by a provider with a durable record");
        }
        let deleted = gone || pod["metadata"]["deletionTimestamp"].is_string();
        // No fault takes a pod away, and the churn leaves the steady ones alone.
        if !condition(&pod, "DisruptionTarget").is_null()
            || (deleted && name_of(&pod).starts_with("steady"))
        {
            broken.push("was taken away though healthy");
        }
        self.violations.extend(
            broken
                .iter()
                .map(|what| format!("{what}: {} {uid}", name_of(&pod))),
        );
        track.unwanted |= deleted && !is_terminal(&track.last);
        track.last = pod;
        track.gone = gone;
        self.listed.insert(uid);
    }

    /// Only right when all is at rest, so that the watch has shown every deletion.
    pub fn violations(&mut self) -> Vec<String> {
        self.listen();
        let mut seen = HashSet::new();
        for run in self.runs.iter().filter(|run| !run.uid().is_empty()) {
            let Some(track) = self.pods.get(run.uid()) else {
                continue;
            };
            let again = !seen.insert(run.uid());
            let run_once = track.last["spec"]["restartPolicy"] == "Never";
            let cut_short = run.said.contains("term")
                || (run.connection.is_none() && !run.said.contains("done"));
            let what = if again && run_once {
                "ran twice"
            } else if again {
                "was restarted though healthy"
            } else if track.unwanted {
                continue;
            } else if cut_short {
                "was stopped though healthy"
            } else if phase(&track.last) == "Failed" {
                "failed though its work was done"
            } else {
                continue;
            };
            self.violations.insert(format!(
                "{what}: {} {} {}",
                name_of(&track.last),
                run.uid(),
                track.last["status"]["message"]
            ));
        }
        self.violations.iter().cloned().collect()
    }

    /// A violation for each pod that failed, for whatever reason, without having run or been deleted.
    pub fn failed_unrun(&self) -> Vec<String> {
        let ran: HashSet<_> = self.runs.iter().map(Run::uid).collect();
        let mut unrun = Vec::new();
        for (uid, track) in &self.pods {
            if phase(&track.last) == "Failed" && !track.unwanted && !ran.contains(uid.as_str()) {
                let why = &track.last["status"]["message"];
                unrun.push(format!("failed without having run: {uid} {why}"));
            }
        }
        unrun
    }
}
