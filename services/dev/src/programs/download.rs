//! Installs programs from their projects' own releases, checked against the published SHA-256.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
    time::Duration,
};

use sha2::{Digest, Sha256};

use super::{ETCD, GRPCURL, HELM, PROMETHEUS, Program, Sources};

const TIMEOUT: Duration = Duration::from_secs(1800);

#[derive(Clone)]
pub struct Sites {
    pub kubernetes: String,
    pub github: String,
}

impl Default for Sites {
    fn default() -> Self {
        Self {
            kubernetes: "https://dl.k8s.io".to_owned(),
            github: "https://github.com".to_owned(),
        }
    }
}

/// A released file, which is the program or a `.tar.gz` with it, and the file beside it that has its checksum.
struct Release {
    base: String,
    file: String,
    checksums: String,
}

fn release(sites: &Sites, program: &Program) -> io::Result<Release> {
    let Program { name, version, .. } = *program;
    let arch = if std::env::consts::ARCH == "aarch64" {
        "arm64"
    } else {
        "amd64"
    };
    let github = |project| format!("{}/{project}/releases/download/v{version}", sites.github);
    let (base, file, checksums) = match *program {
        ETCD => (
            github("etcd-io/etcd"),
            format!("etcd-v{version}-linux-{arch}.tar.gz"),
            "SHA256SUMS".to_owned(),
        ),
        GRPCURL => (
            github("fullstorydev/grpcurl"),
            format!(
                "grpcurl_{version}_linux_{}.tar.gz",
                arch.replace("amd64", "x86_64")
            ),
            format!("grpcurl_{version}_checksums.txt"),
        ),
        HELM => {
            let file = format!("helm-v{version}-linux-{arch}.tar.gz");
            (
                "https://get.helm.sh".to_owned(),
                file.clone(),
                format!("{file}.sha256sum"),
            )
        }
        PROMETHEUS => (
            github("prometheus/prometheus"),
            format!("prometheus-{version}.linux-{arch}.tar.gz"),
            "sha256sums.txt".to_owned(),
        ),
        _ if name.starts_with("kube") => (
            format!("{}/release/v{version}/bin/linux/{arch}", sites.kubernetes),
            name.to_owned(),
            format!("{name}.sha256"),
        ),
        _ => {
            return Err(io::Error::other(
                "its project publishes no binary; install it with your package manager",
            ));
        }
    };
    Ok(Release {
        base,
        file,
        checksums,
    })
}

pub async fn install(sources: &Sources, program: &Program) -> io::Result<()> {
    let (release, name, target) = (
        release(&sources.sites, program)?,
        program.name,
        sources.cached(program),
    );
    // A plain thread, since the runtime would wait for one of its own and so delay a Ctrl-C.
    let (done, result) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || done.send(fetch(&release, name, &target)));
    result.await.map_err(io::Error::other)?
}

fn fetch(release: &Release, name: &str, target: &Path) -> io::Result<()> {
    let tls = ureq::tls::TlsConfig::builder()
        .unversioned_rustls_crypto_provider(farnode_server::crypto_provider())
        .build();
    let agent: ureq::Agent = ureq::Agent::config_builder()
        .tls_config(tls)
        .timeout_global(Some(TIMEOUT))
        .build()
        .into();
    let get = |file: &str| {
        let url = format!("{}/{file}", release.base);
        agent
            .get(&url)
            .call()
            .map(|response| response.into_body())
            .map_err(|error| io::Error::other(format!("{url}: {error}")))
    };
    let checksums = get(&release.checksums)?
        .read_to_string()
        .map_err(io::Error::other)?;
    let expected = checksum_of(&release.file, &checksums)
        .ok_or_else(|| io::Error::other(format!("{} does not list it", release.checksums)))?;

    let dir = target.parent().unwrap_or(target);
    let (mut body, mut download) = (
        get(&release.file)?.into_reader(),
        tempfile::tempfile_in(dir)?,
    );
    let (mut digest, mut buffer) = (Sha256::new(), vec![0; 1 << 16]);
    while let length @ 1.. = body.read(&mut buffer)? {
        digest.update(&buffer[..length]);
        download.write_all(&buffer[..length])?;
    }
    let actual: String = digest
        .finalize()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect();
    if !actual.eq_ignore_ascii_case(expected) {
        return Err(io::Error::other(format!(
            "its SHA-256 is {actual}, but {} says {expected}",
            release.checksums
        )));
    }

    download.rewind()?;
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

/// Reads `sha256sum`'s format, or a checksum by itself.
fn checksum_of<'a>(file: &str, checksums: &'a str) -> Option<&'a str> {
    checksums.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|_| {
            words
                .next()
                .is_none_or(|listed| listed.trim_start_matches('*') == file)
        })
    })
}

fn extract(archive: File, name: &str, into: &mut impl Write) -> io::Result<()> {
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() && entry.path()?.ends_with(name) {
            return io::copy(&mut entry, into).map(drop);
        }
    }
    Err(io::Error::other("the archive does not hold it"))
}
