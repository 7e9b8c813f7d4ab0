//! One pull, in a process of its own.
//!
//! That way a supervisor stays small, ends a pull by killing it, and can restart containers while
//! the provider is away. The puller reads a [`PullerRequest`], and writes [`PullerReport`]s, as
//! lines of JSON.

use std::{
    env, fs,
    io::{self, Read, Write},
    path::PathBuf,
    time::{Duration, Instant},
};

use farnode_images::{
    Image, ImageId, ImageName, ImageStore, Keyring, Owners, PullProgress, PullSettings,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::layout::{Layout, read_json};

/// Progress is reported no more often than this.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// The variables that name the machine's certificate authorities, with their values.
pub fn trust_variables() -> Vec<(String, PathBuf)> {
    let mut variables = Vec::new();
    for name in ["SSL_CERT_FILE", "SSL_CERT_DIR"] {
        if let Some(value) = env::var_os(name)
            && let Ok(path) = fs::canonicalize(value)
        {
            variables.push((name.to_owned(), path));
        }
    }
    variables
}

/// What to pull. It holds secrets, and so travels through a pipe and has no `Debug`.
#[derive(Serialize, Deserialize)]
pub struct PullerRequest {
    pub layout: Layout,
    pub highest_id: u32,
    pub image: String,
    pub docker_configs: Vec<String>,
}

/// What a puller says: any number of `Progress`, and then `Pulled` or `Failed`.
#[derive(Serialize, Deserialize)]
pub enum PullerReport {
    Progress {
        done: u64,
        total: u64,
    },
    /// The puller keeps the image from being collected until its input ends.
    Pulled(ImageId),
    Failed(String),
}

/// The store of a node whose user namespace maps the ids up to `highest_id`.
pub fn open_store(
    layout: &Layout,
    highest_id: u32,
) -> Result<ImageStore, farnode_images::ImageError> {
    let owners = match highest_id {
        0 => Owners::Flattened,
        highest => Owners::Mapped { highest },
    };
    ImageStore::open(&layout.images(), owners)
}

/// Serves the one request on the standard input. A failed pull is a report, and no error.
pub async fn run() -> io::Result<()> {
    farnode_images::limits::limit_own_memory();

    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let request = serde_json::from_str(&line)?;
    match pull(&request).await {
        Ok(image) => {
            send(&PullerReport::Pulled(image.id.clone()))?;
            // Hold the image's lease until the supervisor has taken one of its own.
            io::stdin().read_to_end(&mut Vec::new())?;
            Ok(())
        }
        Err(error) => send(&PullerReport::Failed(error.to_string())),
    }
}

async fn pull(request: &PullerRequest) -> Result<Image, Box<dyn std::error::Error>> {
    // The settings are read for each pull, so that a provider's new flags reach the pods that
    // already wait.
    let settings: PullSettings =
        read_json(&request.layout.pull_settings())?.ok_or("the provider has left no settings")?;
    let name: ImageName = request.image.parse()?;
    let keyring = Keyring::parse(request.docker_configs.iter().map(String::as_str));

    let next_due = Mutex::new(Instant::now());
    let report = |PullProgress { done, total }| {
        let mut next_due = next_due.lock();
        if Instant::now() >= *next_due {
            *next_due = Instant::now() + PROGRESS_INTERVAL;
            let _ = send(&PullerReport::Progress { done, total });
        }
    };
    let store = open_store(&request.layout, request.highest_id)?;
    Ok(store.pull(&name, &keyring, &settings, &report).await?)
}

fn send(report: &PullerReport) -> io::Result<()> {
    writeln!(io::stdout(), "{}", serde_json::to_string(report)?)
}
