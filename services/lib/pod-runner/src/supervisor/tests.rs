//! The supervisor with no socket and no process: files on one side, a fake runtime on the
//! other.

use std::path::Path;

use farnode_pod::PrepareError;
use farnode_proto::provider::{Container, Revision, container_status::State};
use farnode_provider_kit::async_trait;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::*;
use crate::{
    runtime::{Events, ExitWatcher, Prepared, Process, Sandbox, Signals, Started},
    stdio::{StreamEnds, Wiring},
    volumes::Ownership,
};

/// The image `absent` fails to pull, `slow` never arrives, `quick` exits with 0, and any other runs
/// until it is signalled.
#[derive(Clone, Default)]
struct FakeRuntime {
    started_images: Arc<Mutex<Vec<String>>>,
}

#[async_trait]
impl Runtime for FakeRuntime {
    async fn prepare(
        &self,
        _: &Pod,
        spec: &Container,
        events: &dyn Events,
    ) -> Result<Box<dyn Prepared>, PrepareError> {
        events.record(false, "Pulling", &spec.image);
        events.publish().await;
        match spec.image.as_str() {
            "absent" => Err(PrepareError::Pull {
                image: spec.image.clone(),
                cause: "not found".into(),
            }),
            "slow" => future::pending().await,
            _ => Ok(Box::new(self.clone())),
        }
    }

    fn ips(&self) -> Vec<String> {
        Vec::new()
    }

    fn ownership(&self) -> Ownership {
        Ownership::default()
    }

    fn has_volatile_volumes(&self) -> bool {
        true
    }
}

#[async_trait]
impl Prepared for FakeRuntime {
    async fn start(self: Box<Self>, _: &Pod, spec: &Container) -> io::Result<Started> {
        self.started_images.lock().push(spec.image.clone());
        let (signals, exit) = mpsc::channel(4);
        if spec.image == "quick" {
            signals.try_send(0).unwrap();
        }
        let process = Process {
            signals: Box::new(signals),
            exit: Box::new(exit),
            streams: StreamEnds::pipes(false)?.0,
        };
        Ok(Started {
            container_id: "fake://1".into(),
            sandbox: self,
            process,
        })
    }
}

#[async_trait]
impl Sandbox for FakeRuntime {
    async fn exec(&self, _: Vec<String>, _: Wiring) -> io::Result<Process> {
        Err(io::ErrorKind::Unsupported.into())
    }

    async fn close(&self) {}

    fn termination_log(&self) -> &Path {
        Path::new("/dev/null")
    }
}

#[async_trait]
impl Signals for mpsc::Sender<i32> {
    async fn terminate(&mut self) {
        self.try_send(143).unwrap();
    }

    async fn kill(&mut self) {
        self.try_send(137).unwrap();
    }
}

#[async_trait]
impl ExitWatcher for mpsc::Receiver<i32> {
    async fn code(&mut self) -> i32 {
        self.recv().await.unwrap()
    }
}

fn container(name: &str, image: &str) -> Container {
    Container {
        name: name.into(),
        image: image.into(),
        ..Default::default()
    }
}

fn write_run_once_pod(dir: &PodDir, image: &str) {
    let pod = Pod {
        containers: vec![container("main", image)],
        restart_policy: RestartPolicy::Never.into(),
        ..Default::default()
    };
    dir.write_pod(&pod, &Revision::default()).unwrap();
}

async fn wait_for(dir: &PodDir, is_wanted: impl Fn(&PodStatus) -> bool) -> PodStatus {
    loop {
        if let Some(status) = dir.read_status().unwrap().filter(&is_wanted) {
            return status;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

fn waits_with(status: &PodStatus, reason: &str) -> bool {
    matches!(&status.containers[0].state, Some(State::Waiting(waiting)) if waiting.reason == reason)
}

/// Supervises the pod until it ends, while `provider` acts on its files.
async fn supervise_with(
    dir: &PodDir,
    runtime: &FakeRuntime,
    provider: impl Future<Output = ()>,
) -> PodStatus {
    let supervisor = supervise(
        dir.clone(),
        Arc::new(runtime.clone()),
        Sockets::default(),
        Duration::from_secs(10),
    );
    let both = tokio::time::timeout(Duration::from_secs(600), future::join(supervisor, provider));
    both.await.unwrap().0.unwrap();
    dir.read_status().unwrap().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_run_once_pod_outlasts_failed_pulls_and_then_runs_once() {
    let root = tempfile::tempdir().unwrap();
    let dir = PodDir(root.path().into());
    let runtime = FakeRuntime::default();
    write_run_once_pod(&dir, "absent");
    let provider = async {
        for reason in ["ErrImagePull", "ImagePullBackOff", "ErrImagePull"] {
            wait_for(&dir, |status| waits_with(status, reason)).await;
        }
        write_run_once_pod(&dir, "quick");
    };
    let status = supervise_with(&dir, &runtime, provider).await;
    assert!(status.stopped);
    assert_eq!(status.containers[0].restart_count, 0);
    assert_eq!(status.containers[0].terminated().unwrap().exit_code, 0);

    supervise_with(&dir, &runtime, async {}).await;
    assert_eq!(*runtime.started_images.lock(), ["quick"]);
}

#[tokio::test(start_paused = true)]
async fn a_container_never_shows_as_ended_during_a_new_images_pull_which_a_stop_ends() {
    let root = tempfile::tempdir().unwrap();
    let dir = PodDir(root.path().into());
    let runtime = FakeRuntime::default();
    write_run_once_pod(&dir, "server");
    let provider = async {
        wait_for(&dir, |status| status.containers[0].running().is_some()).await;
        write_run_once_pod(&dir, "slow");
        let pulling = wait_for(&dir, |status| {
            status.events.iter().any(|event| event.message == "slow")
        })
        .await;
        assert!(waits_with(&pulling, ""));
        dir.write_stop(jiff::Timestamp::now()).unwrap();
    };
    assert!(supervise_with(&dir, &runtime, provider).await.stopped);
    assert_eq!(*runtime.started_images.lock(), ["server"]);
}

#[test]
fn init_containers_refill_lost_volumes_only_in_a_pod_that_always_restarts() {
    for (policy, runs_again) in [
        (RestartPolicy::Always, true),
        (RestartPolicy::OnFailure, false),
        (RestartPolicy::Never, false),
    ] {
        let pod = Pod {
            init_containers: vec![container("init", "quick")],
            containers: vec![container("main", "server")],
            restart_policy: policy.into(),
            ..Default::default()
        };
        let mut status = resume(&pod, PodStatus::default(), &FakeRuntime::default());
        status.containers[0].terminate(0, "", String::new());
        status.containers[1].start();
        let status = resume(&pod, status, &FakeRuntime::default());
        assert_eq!(status.containers[0].terminated().is_none(), runs_again);
        assert_eq!(status.containers[1].terminated().unwrap().exit_code, 137);
    }
}

fn run_once(containers: Vec<Container>, ephemeral_containers: Vec<Container>) -> Pod {
    Pod {
        containers,
        ephemeral_containers,
        restart_policy: RestartPolicy::Never.into(),
        ..Default::default()
    }
}

#[tokio::test(start_paused = true)]
async fn an_ephemeral_container_joins_a_running_pod_and_a_bad_one_ends_alone() {
    let root = tempfile::tempdir().unwrap();
    let dir = PodDir(root.path().into());
    let runtime = FakeRuntime::default();
    write_run_once_pod(&dir, "server");
    let provider = async {
        wait_for(&dir, |status| status.containers[0].running().is_some()).await;
        let bad = Container {
            working_dir: "..".into(),
            ..container("bad", "never")
        };
        let added = vec![bad, container("debug", "shell")];
        let pod = run_once(vec![container("main", "server")], added);
        dir.write_pod(&pod, &Revision::default()).unwrap();
        let status = wait_for(&dir, |status| {
            let debug = status.containers.get(2);
            debug.is_some_and(|debug| debug.running().is_some())
        })
        .await;
        assert!(status.containers[0].running().is_some());
        let refusal = status.containers[1].terminated().unwrap();
        assert!(refusal.message.contains("workingDir"));
        dir.write_stop(jiff::Timestamp::now()).unwrap();
    };
    assert!(supervise_with(&dir, &runtime, provider).await.stopped);
    assert_eq!(*runtime.started_images.lock(), ["server", "shell"]);
}

#[tokio::test(start_paused = true)]
async fn a_container_that_lacks_its_variables_waits_while_the_others_run() {
    let root = tempfile::tempdir().unwrap();
    let dir = PodDir(root.path().into());
    let runtime = FakeRuntime::default();
    let write = |unresolved| {
        let held = Container {
            unresolved,
            ..container("held", "quick")
        };
        let pod = run_once(vec![held, container("other", "quick")], Vec::new());
        dir.write_pod(&pod, &Revision::default()).unwrap();
    };
    write(true);
    let provider = async {
        let status = wait_for(&dir, |status| status.containers[1].terminated().is_some()).await;
        assert!(waits_with(&status, "CreateContainerConfigError") && !status.stopped);
        write(false);
    };
    assert!(supervise_with(&dir, &runtime, provider).await.stopped);
    assert_eq!(*runtime.started_images.lock(), ["quick", "quick"]);
}

#[tokio::test(start_paused = true)]
async fn new_limits_end_a_back_off_and_those_of_the_pod_itself_are_infeasible() {
    let root = tempfile::tempdir().unwrap();
    let dir = PodDir(root.path().into());
    let runtime = FakeRuntime::default();
    let mut pod = Pod {
        containers: vec![container("main", "quick")],
        ..Default::default()
    };
    dir.write_pod(&pod, &Revision::default()).unwrap();
    let provider = async {
        // By now it waits for 40 s.
        let restarts = |status: &PodStatus| status.containers[0].restart_count;
        wait_for(&dir, |status| restarts(status) == 3).await;
        let resized_at = tokio::time::Instant::now();
        pod.containers[0].limits = [("memory".into(), "1Gi".into())].into();
        pod.manifest_json = r#"{"spec": {"resources": {"limits": {"memory": "1Gi"}}}}"#.into();
        dir.write_pod(&pod, &Revision::default()).unwrap();
        wait_for(&dir, |status| restarts(status) > 3).await;
        assert!(resized_at.elapsed() < Duration::from_secs(20));

        let status = wait_for(&dir, |status| status.resize_problem.is_some()).await;
        assert_eq!(status.resize_problem.unwrap().reason, "Infeasible");
        dir.write_stop(jiff::Timestamp::now()).unwrap();
    };
    supervise_with(&dir, &runtime, provider).await;
}
