//! What the tests share: two control planes, and a rig for each test with its own namespace and services.

mod api;
mod mock;
mod pair;
mod proxy;
mod release;
mod rig;
mod terminal;
pub mod twisted;

use std::{
    path::{Path, PathBuf},
    process::Stdio,
    sync::{Arc, LazyLock, Mutex},
    time::Duration,
};

pub use api::{condition, is_ready, items, name_of, phase, text, uid_of};
use farnode_dev::{
    Progress,
    control_plane::ControlPlane,
    janitor::{Chore, Janitor},
    process::Process,
    programs::{self, Programs, Sources},
};
pub use mock::{Mock, node};
pub use pair::Pair;
pub use proxy::{Proxy, Verdict};
pub use release::Release;
pub use rig::Rig;
pub use serde_json::{Value, json};
pub use terminal::Terminal;
use tokio::{process::Command, time::Instant};

pub const FARNODE: &str = env!("CARGO_BIN_EXE_farnode");

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Held by tests that have DaemonSets: a taint service that places them does so in every namespace.
pub static DAEMON_SETS: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

pub struct Shared {
    pub dir: PathBuf,
    pub kubeconfig: PathBuf,
    /// etcd, the API server, the scheduler and the controller manager.
    pub processes: Mutex<Vec<Process>>,
    pub programs: Programs,
    /// Statics never drop. The janitor's pipe closes when the test process ends, and it then cleans up.
    pub janitor: Arc<Janitor>,
}

pub static SHARED: LazyLock<Shared> = LazyLock::new(start_plane);

/// The second cluster, for the cluster provider.
pub static REMOTE: LazyLock<Shared> = LazyLock::new(start_plane);

/// A control plane for one test alone, which acts on a whole cluster. It is killed when the guard is dropped.
pub fn own_cluster() -> (&'static Shared, impl Drop) {
    struct Guard(&'static Shared);
    impl Drop for Guard {
        fn drop(&mut self) {
            self.0
                .processes
                .lock()
                .unwrap_or_else(|poisoned| poisoned.into_inner())
                .clear();
        }
    }
    let cluster = Box::leak(Box::new(start_plane()));
    (cluster, Guard(cluster))
}

/// A program that only some tests need, installed on first use.
pub async fn program(program: programs::Program) -> PathBuf {
    let found = Programs::find(
        &Sources::from_environment(None).unwrap(),
        &[program],
        &Progress::default(),
    )
    .await;
    found.unwrap().path(&program).unwrap()
}

/// The body of a plain HTTP response with a status below 400.
pub async fn http_get(address: &str, path: &str) -> Result<String, String> {
    let client = kube::Client::try_from(kube::Config::new(
        format!("http://{address}").parse().unwrap(),
    ))
    .unwrap();
    let request = http::Request::get(path).body(Vec::new()).unwrap();
    client
        .request_text(request)
        .await
        .map_err(|error| format!("{address}{path}: {error}"))
}

fn start_plane() -> Shared {
    let start = async || {
        let janitor = Arc::new(Janitor::start(Path::new(FARNODE)).unwrap());
        // Short, for the sockets in it, and open to the user that unsandboxed pods run as.
        let dir = tempfile::Builder::new()
            .prefix("fn-")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o711))
            .tempdir_in("/tmp")
            .unwrap()
            .keep();
        janitor.add(Chore::Delete(dir.clone()));
        let (required, progress) = (
            [programs::CONTROL_PLANE, &[programs::GRPCURL]].concat(),
            Progress::default(),
        );
        let programs = Programs::find(
            &Sources::from_environment(None).unwrap(),
            &required,
            &progress,
        )
        .await
        .unwrap();
        let plane = ControlPlane::start(&dir, &programs, &janitor, &progress)
            .await
            .unwrap();
        progress.finish();
        Shared {
            dir,
            kubeconfig: plane.kubeconfig,
            processes: plane.processes.into(),
            programs,
            janitor,
        }
    };
    std::thread::spawn(move || tokio::runtime::Runtime::new().unwrap().block_on(start()))
        .join()
        .unwrap()
}

/// Waits until the probe gives a value. Its last error says what was there instead.
pub async fn eventually<T>(mut probe: impl AsyncFnMut() -> Result<T, String>) -> T {
    // A shorter wait is handy while a test is being written.
    let seconds = std::env::var("FARNODE_TEST_PATIENCE")
        .ok()
        .and_then(|seconds| seconds.parse().ok());
    let deadline = Instant::now() + seconds.map_or(PATIENCE, Duration::from_secs);
    loop {
        match probe().await {
            Ok(value) => return value,
            Err(instead) => assert!(Instant::now() < deadline, "gave up waiting: {instead}"),
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(async || holds().await.then_some(()).ok_or_else(|| what.to_owned())).await;
}

#[derive(Debug)]
pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.code, 0, "{self:?}");
        self.stdout
    }

    /// Asserts a failure that mentions `words`.
    #[track_caller]
    pub fn fails_with(self, words: &str) -> Self {
        assert!(
            self.code != 0 && self.stderr.contains(words),
            "expected {words:?} in {self:?}"
        );
        self
    }
}

pub async fn run(command: &mut Command) -> Output {
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(PATIENCE, output)
        .await
        .expect("the command hangs")
        .unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Output {
        code: output.status.code().unwrap_or(-1),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

/// Has node-controller serve the kubelet API with a certificate that the API server trusts.
pub fn kubelet_flags() -> String {
    kubelet_flags_in(&SHARED)
}

pub fn kubelet_flags_in(cluster: &Shared) -> String {
    format!(
        "--kubelet-listen 127.0.0.1:0 --kubelet-cert-file {0}/kubelet.crt --kubelet-key-file {0}/kubelet.key",
        cluster.dir.join("pki").display()
    )
}

/// Splits a command line as a shell would.
pub fn words(line: &str) -> Vec<String> {
    shlex::split(line).unwrap()
}

pub async fn farnode(line: &str) -> Output {
    run(Command::new(FARNODE).args(words(line))).await
}

/// The PIDs of live processes whose command line holds the text.
pub fn processes_with(text: &str) -> Vec<i32> {
    processes_where("cmdline", text)
}

fn processes_where(file: &str, text: &str) -> Vec<i32> {
    let entries = std::fs::read_dir("/proc").unwrap().flatten();
    let matching = entries.filter(|entry| {
        std::fs::read(entry.path().join(file)).is_ok_and(|line| {
            String::from_utf8_lossy(&line)
                .replace('\0', " ")
                .contains(text)
        })
    });
    matching
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

pub fn signal(pid: i32, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid).unwrap(), signal).unwrap();
}

/// `base`, with a JSON merge patch applied.
pub fn merged(mut base: Value, patch: Value) -> Value {
    let (Some(fields), Value::Object(changes)) = (base.as_object_mut(), &patch) else {
        return patch;
    };
    for (key, change) in changes {
        let old = fields.remove(key).unwrap_or_default();
        if !change.is_null() {
            fields.insert(key.clone(), merged(old, change.clone()));
        }
    }
    base
}

/// A file of the repository.
pub fn source(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}
