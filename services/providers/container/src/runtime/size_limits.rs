//! Enforces the `sizeLimit` of emptyDirs on disk by measuring them, as a kubelet does.

use std::{
    collections::HashSet,
    fs::File,
    future::pending,
    io,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, Instant},
};

use farnode_core::quantity::Amount;
use farnode_pod::manifest::VolumeSpec;

use super::{context::RuncPodContext, walk::walk};

const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);

/// Between those, the wait is this many times as long as the last measuring took.
const REST_FACTOR: u32 = 50;

/// The unit in which `stat` counts the space that a file takes.
const BLOCK_BYTES: u64 = 512;

/// The limit of an emptyDir, in bytes. A limit of zero counts as none.
pub fn limit(volume: &VolumeSpec) -> Option<u64> {
    let text = volume.empty_dir.as_ref()?.size_limit.as_ref()?;
    Some(text.parse::<Amount>().ok()?.whole()).filter(|bytes| *bytes > 0)
}

/// Resolves once a volume is above its limit, with a message that says so.
pub async fn until_exceeded(context: &RuncPodContext) -> String {
    let on_disk = context
        .spec
        .volumes
        .iter()
        .filter(|volume| !volume.is_in_memory());
    let limited = Vec::from_iter(on_disk.filter_map(|volume| Some((volume, limit(volume)?))));
    if limited.is_empty() {
        return pending().await;
    }
    loop {
        let began = Instant::now();
        for (volume, limit) in &limited {
            let name = &volume.name;
            let dir = context.dir.volumes().join(name);
            let limit = *limit;
            // A tree that is moved during a walk can count twice, so two walks must agree.
            let is_above =
                move || io::Result::Ok(bytes_used(&dir)? > limit && bytes_used(&dir)? > limit);
            match tokio::task::spawn_blocking(is_above).await {
                Ok(Ok(true)) => {
                    let limit = volume
                        .empty_dir
                        .as_ref()
                        .and_then(|dir| dir.size_limit.as_deref());
                    let limit = limit.unwrap_or_default();
                    return format!(
                        "Usage of EmptyDir volume {name:?} exceeds the limit {limit:?}."
                    );
                }
                Ok(Err(error)) => {
                    return format!("EmptyDir volume {name:?} cannot be measured: {error}.");
                }
                _ => {}
            }
        }
        tokio::time::sleep(
            (began.elapsed() * REST_FACTOR).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL),
        )
        .await;
    }
}

/// As `du` counts: blocks and not lengths, and a file with several names once.
fn bytes_used(dir: &Path) -> io::Result<u64> {
    // It is made only when the pod starts.
    let Ok(dir) = File::open(dir) else {
        return Ok(0);
    };
    let mut bytes = 0;
    let mut linked = HashSet::new();
    walk(&dir, &mut |_, file| {
        if file.is_dir() || file.nlink() == 1 || linked.insert(file.ino()) {
            bytes += file.blocks() * BLOCK_BYTES;
        }
        Ok(())
    })?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::symlink};

    use super::*;

    #[test]
    fn holes_further_names_and_what_links_lead_to_do_not_count() {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| root.path().join(name);
        let mut noise = vec![0; 1 << 20];
        fastrand::fill(&mut noise);
        fs::create_dir_all(path("volume/deep")).unwrap();
        fs::write(path("volume/deep/file"), &noise).unwrap();
        fs::hard_link(path("volume/deep/file"), path("volume/again")).unwrap();
        File::create(path("volume/sparse"))
            .unwrap()
            .set_len(1 << 30)
            .unwrap();
        fs::write(path("outside"), &noise).unwrap();
        symlink("..", path("volume/link")).unwrap();

        assert_eq!(bytes_used(&path("volume")).unwrap() >> 20, 1);
    }
}
