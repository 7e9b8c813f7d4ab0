//! Images, as SIF files on the shared file system.
//!
//! `cache` keeps the files, and has `downloader` and Apptainer make those that it lacks. `of_pod`
//! gets each of one pod's, again and again if need be.

pub mod cache;
pub mod downloader;
pub mod of_pod;
