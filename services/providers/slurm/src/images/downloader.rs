//! One download, in a process of its own.
//!
//! A registry decides how much memory its answers take, so that process has a limit. It reads a
//! [`DownloadRequest`] and prints the result, both as JSON.

use std::{
    error::Error,
    io::{self, Write},
    path::{Path, PathBuf},
    process::Stdio,
};

use farnode_images::{DownloadedImage, ImageDownload, Keyring, PullSettings};
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWriteExt, process::Command};

use crate::subprocess::SUBCOMMAND;

/// What to download. It holds secrets, and so travels through a pipe and has no `Debug`.
#[derive(Serialize, Deserialize)]
pub struct DownloadRequest {
    pub image: String,
    pub docker_configs: Vec<String>,
    pub settings: PullSettings,
    pub earlier: Option<DownloadedImage>,
    /// The directory of the SIF files.
    pub cache: PathBuf,
    /// Where the OCI layout is to go.
    pub layout: PathBuf,
}

/// The SIF file of the content with this key.
pub fn sif_file(cache: &Path, key: &str) -> PathBuf {
    cache.join(format!("{key}.sif"))
}

impl DownloadRequest {
    /// Has a downloader carry it out. Dropping the future kills that.
    pub async fn send(&self) -> Result<DownloadedImage, Box<dyn Error + Send + Sync>> {
        let mut child = Command::new("/proc/self/exe")
            .args([SUBCOMMAND, "download"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        if let Some(mut input) = child.stdin.take() {
            input.write_all(&serde_json::to_vec(self)?).await?;
        }
        let output = child.wait_with_output().await?;
        let result: Result<DownloadedImage, String> = serde_json::from_slice(&output.stdout)
            .map_err(|_| format!("the process that pulled it ended with {}", output.status))?;
        Ok(result?)
    }

    async fn carry_out(&self) -> Result<DownloadedImage, Box<dyn Error>> {
        let download = ImageDownload {
            name: &self.image.parse()?,
            earlier: self.earlier.as_ref(),
            is_stored: &|key| sif_file(&self.cache, key).exists(),
            directory: &self.layout,
        };
        let keyring = Keyring::parse(self.docker_configs.iter().map(String::as_str));
        Ok(download.run(&keyring, &self.settings).await?)
    }
}

/// Serves the one request on the standard input. A failed download is a result, and no error.
pub async fn run() -> io::Result<()> {
    farnode_images::limits::limit_own_memory();
    let request: DownloadRequest = serde_json::from_reader(io::stdin().lock())?;
    let result = request.carry_out().await.map_err(|error| error.to_string());
    writeln!(io::stdout(), "{}", serde_json::to_string(&result)?)
}
