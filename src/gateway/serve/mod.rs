//! What an installer is served. It fetches through `upstream`, and leaves each decision to `vet`.

mod build;
mod catalogue;
mod handover;
mod install;
mod installer;
mod operator_rule;
mod outcome;
mod pages;
mod remembered;
mod run;
mod scope;
mod served;
mod server;
mod shelf;

pub use self::build::{BuildFailure, Builder, Built, Destination, Order};
pub use self::install::{Install, InstallRequest, Saver};
pub use self::remembered::Recalled;
pub use self::run::Run;
pub use self::shelf::Shelf;
