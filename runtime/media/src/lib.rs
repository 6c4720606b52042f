//! From the place of an image to its pixels, at the size that a model wants.
//!
//! In: a URL, which [`Sources`] reads if the operator allows it. Out: a [`Bitmap`]. In between, an [`ImageFile`] knows
//! its size from its header alone, so that every limit is checked before a pixel is decoded. Nothing here knows graphs.
//!
//! Internal to Sinter's commands: any item may change in any release.
#![doc(hidden)]

mod decode;
mod resize;
mod sizing;
mod sources;

pub use decode::{Bitmap, ImageFile};
pub use sizing::Sizing;
pub use sources::{Sources, read_file};

/// The largest file of an image.
pub const MAX_IMAGE_BYTES: usize = 32 << 20;
/// The most pixels of an image before it is resized.
const MAX_IMAGE_PIXELS: usize = 1 << 26;

/// What is wrong with an image or its place.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct MediaError(pub String);

fn check_bytes(bytes: usize) -> Result<(), MediaError> {
    if bytes > MAX_IMAGE_BYTES {
        return Err(MediaError(format!("it is over the limit of {} MiB", MAX_IMAGE_BYTES >> 20)));
    }
    Ok(())
}
