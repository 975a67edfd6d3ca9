//! What is fetched from registries and from the source of advisories: HTTP, logins, retries and the cache.

pub mod advisories;
pub mod blocks;
pub mod cache;
mod catalogue;
mod credentials;
pub mod download;
mod edition;
pub mod files;
pub mod http;
pub mod index;
mod kept_pages;
pub mod listing;
pub mod packs;
pub mod store;
mod table;
