//! Every decision of the gateway, made from pages and files that it is given. Nothing here fetches or waits.

pub mod advisories;
pub mod filter;
pub mod findings;
pub mod graph;
pub mod locked_addresses;
pub mod lookups;
pub mod needs;
pub mod notice;
pub mod page;
pub mod receipt;
mod scripts;
pub mod stale;
#[cfg(test)]
mod tests;
pub mod vetting;
