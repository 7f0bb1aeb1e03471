mod firmware;
mod in_vm;
mod launch;
mod rmp;
