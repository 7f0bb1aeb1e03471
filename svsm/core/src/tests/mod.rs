//! The security rules of the core protocol, against a model of the RMP and a host that abuses it.

mod calls;
mod lapses;
mod model;
mod pages;
mod vcpus;
