//! Installs programs from their projects' own releases, checked against the published SHA-256.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use farnode_server::http_agent_config;
use sha2::{Digest, Sha256};

use super::{
    catalog::{ETCD, GRPCURL, HELM, PROMETHEUS, Program, RUNC},
    sources::{ProgramSources, ReleaseSites},
};

/// How long one file may take to download.
const TIMEOUT: Duration = Duration::from_secs(1800);

/// Where a project publishes a program.
struct Release {
    /// The URL of the directory that holds both files.
    base: String,
    /// The program itself, or a `.tar.gz` with it.
    file: String,
    /// The file that lists the checksum of `file`.
    checksums: String,
}

impl Release {
    /// `None` if the program's project publishes no binary.
    fn of(program: &Program, sites: &ReleaseSites) -> Option<Self> {
        let Program { name, version, .. } = *program;
        let arch = match std::env::consts::ARCH {
            "aarch64" => "arm64",
            _ => "amd64",
        };
        let github = |project| format!("{}/{project}/releases/download/v{version}", sites.github);

        let release = match *program {
            ETCD => Self {
                base: github("etcd-io/etcd"),
                file: format!("etcd-v{version}-linux-{arch}.tar.gz"),
                checksums: "SHA256SUMS".to_owned(),
            },
            GRPCURL => {
                let arch = arch.replace("amd64", "x86_64");
                Self {
                    base: github("fullstorydev/grpcurl"),
                    file: format!("grpcurl_{version}_linux_{arch}.tar.gz"),
                    checksums: format!("grpcurl_{version}_checksums.txt"),
                }
            }
            HELM => Self {
                base: "https://get.helm.sh".to_owned(),
                file: format!("helm-v{version}-linux-{arch}.tar.gz"),
                checksums: format!("helm-v{version}-linux-{arch}.tar.gz.sha256sum"),
            },
            PROMETHEUS => Self {
                base: github("prometheus/prometheus"),
                file: format!("prometheus-{version}.linux-{arch}.tar.gz"),
                checksums: "sha256sums.txt".to_owned(),
            },
            RUNC => Self {
                base: github("opencontainers/runc"),
                file: format!("runc.{arch}"),
                checksums: "runc.sha256sum".to_owned(),
            },
            _ if name.starts_with("kube") => Self {
                base: format!("{}/release/v{version}/bin/linux/{arch}", sites.kubernetes),
                file: name.to_owned(),
                checksums: format!("{name}.sha256"),
            },
            _ => return None,
        };
        Some(release)
    }

    /// Downloads the released file into a nameless file in `dir`, and checks its SHA-256.
    fn download(&self, dir: &Path) -> io::Result<File> {
        let agent = ureq::Agent::from(http_agent_config(TIMEOUT).build());
        let get = |file: &str| {
            let url = format!("{}/{file}", self.base);
            match agent.get(&url).call() {
                Ok(response) => Ok(response.into_body()),
                Err(error) => Err(io::Error::other(format!("{url}: {error}"))),
            }
        };

        let list = &self.checksums;
        let checksums = get(list)?.read_to_string().map_err(io::Error::other)?;
        let expected = checksum_of(&self.file, &checksums)
            .ok_or_else(|| io::Error::other(format!("{list} does not list it")))?;

        let body = get(&self.file)?.into_reader();
        let mut download = tempfile::tempfile_in(dir)?;
        let actual = copy_with_sha256(body, &mut download)?;
        if !actual.eq_ignore_ascii_case(expected) {
            return Err(io::Error::other(format!(
                "its SHA-256 is {actual}, but {list} says {expected}"
            )));
        }

        download.rewind()?;
        Ok(download)
    }
}

/// Puts the program into the cache. On an error, nothing of it is left there.
pub async fn install(sources: &ProgramSources, program: &Program) -> io::Result<()> {
    let Some(release) = Release::of(program, &sources.sites) else {
        return Err(io::Error::other(
            "its project publishes no binary; install it with your package manager",
        ));
    };
    let name = program.name;
    let target = sources.cached(program);

    // The runtime would wait for a thread of its own as it shuts down, and so delay a Ctrl-C.
    let (done, result) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || done.send(install_blocking(&release, name, &target)));
    result.await.map_err(io::Error::other)?
}

fn install_blocking(release: &Release, name: &str, target: &Path) -> io::Result<()> {
    let dir = target.parent().unwrap_or(target);
    let mut download = release.download(dir)?;

    let mut program = tempfile::NamedTempFile::new_in(dir)?;
    if release.file.ends_with(".tar.gz") {
        extract(download, name, &mut program)?;
    } else {
        io::copy(&mut download, &mut program)?;
    }
    program
        .as_file()
        .set_permissions(fs::Permissions::from_mode(0o755))?;
    program.persist(target)?.sync_all()
}

/// Copies everything, and returns its SHA-256 in hexadecimal.
fn copy_with_sha256(mut from: impl Read, to: &mut File) -> io::Result<String> {
    let mut digest = Sha256::new();
    let mut buffer = vec![0; 64 * 1024];
    loop {
        let length = from.read(&mut buffer)?;
        if length == 0 {
            break;
        }
        digest.update(&buffer[..length]);
        to.write_all(&buffer[..length])?;
    }
    Ok(digest
        .finalize()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect())
}

/// Reads `sha256sum`'s format, or a checksum by itself. Other lines, such as those of a signature,
/// are passed over.
fn checksum_of<'a>(file: &str, checksums: &'a str) -> Option<&'a str> {
    checksums.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        let checksum = words.next()?;
        let is_checksum = checksum.bytes().all(|byte| byte.is_ascii_hexdigit());
        let is_of_file = words
            .next()
            .is_none_or(|listed| listed.trim_start_matches('*') == file);
        (is_checksum && is_of_file).then_some(checksum)
    })
}

/// Copies the file called `name` out of a `.tar.gz`, from whatever directory it is in.
fn extract(archive: File, name: &str, into: &mut impl Write) -> io::Result<()> {
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() && entry.path()?.ends_with(name) {
            io::copy(&mut entry, into)?;
            return Ok(());
        }
    }
    Err(io::Error::other("the archive does not hold it"))
}
