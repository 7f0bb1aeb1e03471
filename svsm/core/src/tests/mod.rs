//! The tests, and the models of the hardware that they share with the fuzzer.

pub mod device;
pub mod model;

#[cfg(test)]
mod calls;
#[cfg(test)]
mod lapses;
#[cfg(test)]
mod pages;
#[cfg(test)]
mod parameters;
#[cfg(test)]
mod vcpus;
