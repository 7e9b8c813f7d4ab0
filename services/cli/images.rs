//! What `farnode images` prints. The container provider's crate does the work.

use farnode_core::text::byte_size;
use farnode_images::Listing;
use farnode_provider_container::images::{self, ImagesArgs, ImagesOutcome};
use farnode_server::text::say;

use crate::output::{ago, since, table};

pub fn run(args: ImagesArgs) -> anyhow::Result<()> {
    match images::run(args)? {
        ImagesOutcome::Listed(images) => {
            let header = ["NAME", "ID", "SIZE", "LAST USED", "IN USE"];
            say(table(header, images.iter().flat_map(rows)));
        }
        ImagesOutcome::Imported(names) => {
            for name in names {
                say(format_args!("Imported {name}"));
            }
        }
        ImagesOutcome::Pruned(freed) => {
            let count = freed.images;
            let plural = if count == 1 { "" } else { "s" };
            let size = byte_size(freed.bytes);
            say(format_args!(
                "Removed {count} image{plural}, and freed {size}"
            ));
        }
    }
    Ok(())
}

/// A row for each of the image's names, or a single row if it has no name.
fn rows(image: &Listing) -> Vec<[String; 5]> {
    let id = image.id.to_string();
    let short_id: String = id.trim_start_matches("sha256:").chars().take(12).collect();
    let last_used = ago(since(image.last_used));
    let in_use = if image.in_use { "yes" } else { "no" };
    let row = |name: &str| {
        [
            name.to_owned(),
            short_id.clone(),
            byte_size(image.size),
            last_used.clone(),
            in_use.to_owned(),
        ]
    };

    if image.names.is_empty() {
        return vec![row("<none>")];
    }
    image.names.iter().map(|name| row(name)).collect()
}
