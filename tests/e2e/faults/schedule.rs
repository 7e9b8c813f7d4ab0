//! The faults. They are dealt from a shuffled deck, so that every kind comes up, and several can be
//! in force at once.

use std::time::Duration;

use futures::{StreamExt, stream::FuturesUnordered};
use jiff::Timestamp;
use rustix::process::Signal;
use tokio::time::sleep;

use crate::harness::*;

pub const API_SERVER: &str = "kube-apiserver";

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Kill(&'static str),
    /// SIGTERM.
    Restart(&'static str),
    Freeze(&'static str),
    /// A freeze that outlasts a provider's grace and the deadline of every call.
    Hang(&'static str),
    Compact,
    /// These are for the proxy before the home cluster (0) or the remote one (1).
    Cut(usize),
    Stall(usize),
    Refuse(usize, u16),
    LoseAnswers(usize),
}

impl Fault {
    /// Only one fault at a time is in force on each victim.
    fn victim(self) -> String {
        match self {
            Self::Kill(name) | Self::Restart(name) | Self::Freeze(name) | Self::Hang(name) => {
                name.to_owned()
            }
            Self::Compact => API_SERVER.to_owned(),
            Self::Cut(side)
            | Self::Stall(side)
            | Self::Refuse(side, _)
            | Self::LoseAnswers(side) => side.to_string(),
        }
    }
}

/// Any of the `processes` may be frozen, but only the `mortal` ones ended.
pub fn deck(processes: &[&'static str], mortal: &[&'static str]) -> Vec<Fault> {
    let ends = mortal
        .iter()
        .flat_map(|name| [Fault::Kill(name), Fault::Restart(name)]);
    let network = [0, 1].into_iter().flat_map(|side| {
        [
            Fault::Cut(side),
            Fault::Stall(side),
            Fault::LoseAnswers(side),
        ]
        .into_iter()
        .chain([429, 410, 500].map(|code| Fault::Refuse(side, code)))
    });
    let plane = [
        Fault::Kill(API_SERVER),
        Fault::Freeze(API_SERVER),
        Fault::Compact,
    ];
    ends.chain(processes.iter().map(|name| Fault::Freeze(name)))
        .chain(network)
        .chain(plane)
        .collect()
}

pub struct Saboteur<'a> {
    pub rig: &'a Rig,
    pub proxies: [&'a Proxy; 2],
}

impl Saboteur<'_> {
    /// Returns once the last fault has been undone.
    pub async fn play(&self, faults: &[Fault], random: &mut fastrand::Rng) {
        let mut in_force = FuturesUnordered::new();
        let mut busy = Vec::new();
        for &fault in faults {
            let mut pause = std::pin::pin!(sleep(Duration::from_millis(random.u64(200..1200))));
            while busy.contains(&fault.victim()) || !pause.is_elapsed() {
                tokio::select! {
                    Some(done) = in_force.next() => busy.retain(|victim| *victim != done),
                    () = &mut pause, if !pause.is_elapsed() => {}
                }
            }
            eprintln!("{} {fault:?}", Timestamp::now());
            busy.push(fault.victim());
            in_force.push(self.inflict(
                fault,
                Duration::from_millis(random.u64(..4000)),
                random.fork(),
            ));
        }
        while in_force.next().await.is_some() {}
    }

    fn process<T>(
        &self,
        name: &str,
        act: impl FnOnce(&mut farnode_dev::process::LoggedProcess) -> T,
    ) -> T {
        match name {
            API_SERVER => act(&mut self.rig.cluster.processes.lock().unwrap()[1]),
            _ => self.rig.process(name, act),
        }
    }

    async fn inflict(&self, fault: Fault, length: Duration, mut random: fastrand::Rng) -> String {
        let send = |name, sent| {
            signal(
                self.process(name, |process| process.pid().unwrap()) as i32,
                sent,
            )
        };
        match fault {
            Fault::Kill(name) | Fault::Restart(name) => {
                send(
                    name,
                    if let Fault::Kill(_) = fault {
                        Signal::KILL
                    } else {
                        Signal::TERM
                    },
                );
                until("an exit", async || {
                    self.process(name, |process| process.exited().is_some())
                })
                .await;
                sleep(length / 2).await;
                self.process(name, |process| process.restart().unwrap());
                let ready = || {
                    self.rig
                        .client
                        .request_text(http::Request::get("/readyz").body(Vec::new()).unwrap())
                };
                until("the API server", async || {
                    name != API_SERVER || ready().await.is_ok()
                })
                .await;
                if name == API_SERVER {
                    // The scheduler and the controllers would back off for up to a minute, and
                    // hold up the churn.
                    self.rig.cluster.processes.lock().unwrap()[2..]
                        .iter_mut()
                        .for_each(|process| process.restart().unwrap());
                }
            }
            Fault::Freeze(name) | Fault::Hang(name) => {
                send(name, Signal::STOP);
                sleep(if let Fault::Hang(_) = fault {
                    Duration::from_secs(35)
                } else {
                    length * 2
                })
                .await;
                send(name, Signal::CONT);
            }
            Fault::Compact => self.compact().await,
            Fault::Cut(side) => self.proxies[side].cut(),
            Fault::Stall(side) => {
                self.proxies[side].stall(true);
                sleep(length).await;
                self.proxies[side].stall(false);
            }
            Fault::Refuse(side, _) | Fault::LoseAnswers(side) => {
                self.proxies[side].set_rule(move |request| match fault {
                    Fault::Refuse(_, 410) if request.contains("watch=true") => Verdict::Fail(410),
                    Fault::Refuse(_, code @ (429 | 500)) if random.bool() => Verdict::Fail(code),
                    Fault::LoseAnswers(_) if !request.starts_with("GET") => Verdict::LoseAnswer,
                    _ => Verdict::Pass,
                });
                self.proxies[side].cut();
                sleep(length).await;
                self.proxies[side].set_rule(|_| Verdict::Pass);
            }
        }
        fault.victim()
    }

    /// Up to the newest revision, through etcd's HTTP gateway.
    async fn compact(&self) {
        let etcd = self.rig.cluster.processes.lock().unwrap()[0].pid().unwrap();
        let flags = std::fs::read_to_string(format!("/proc/{etcd}/cmdline")).unwrap();
        let url = flags
            .split('\0')
            .find_map(|flag| flag.strip_prefix("--listen-client-urls="))
            .unwrap();
        let pki = self.rig.cluster.dir.join("pki");
        let config = self.rig.kubeconfig_with("etcd", |config| {
            config["clusters"][0]["cluster"] =
                json!({"server": url, "certificate-authority": pki.join("etcd-ca.crt")});
            config["users"][0]["user"] = json!({
                "client-certificate": pki.join("etcd.crt"),
                "client-key": pki.join("etcd.key"),
            });
        });
        let client = farnode_dev::control_plane::client(&config).await.unwrap();
        let call = |path, body: Value| {
            client.request::<Value>(
                http::Request::post(path)
                    .body(body.to_string().into())
                    .unwrap(),
            )
        };
        // A write first, so that there is a revision to compact however little has happened.
        let revision = call("/v3/kv/put", json!({"key": "ZmF1bHQ="}))
            .await
            .unwrap()["header"]["revision"]
            .take();
        call("/v3/kv/compaction", json!({"revision": revision}))
            .await
            .unwrap();
    }
}
