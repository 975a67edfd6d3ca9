//! What an installer is served. It fetches through `upstream`, and leaves each decision to `vet`.

mod build;
mod catalogue;
mod install;
mod operator_rule;
mod outcome;
mod pages;
mod parcels;
mod run;
mod scope;
mod served;
mod server;

pub use self::build::{BuildFailure, Builder, Built, Destination, Order};
pub use self::install::{Install, InstallRequest, Saver};
pub use self::parcels::{Compilation, Delivery};
pub use self::run::Run;
