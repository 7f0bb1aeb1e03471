//! The part of the AESM's protocol buffers that concerns ECDSA quotes. Fields that make no
//! difference to the answer are left out, and so skipped.

use prost::{Message, Oneof};

#[derive(Clone, PartialEq, Message)]
pub struct Request {
    #[prost(oneof = "Question", tags = "15, 16, 17, 19, 21, 22")]
    pub question: Option<Question>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Question {
    #[prost(message, tag = "15")]
    InitQuote(InitQuote),
    #[prost(message, tag = "16")]
    QuoteSize(()),
    #[prost(message, tag = "17")]
    Quote(GetQuote),
    #[prost(message, tag = "19")]
    SelectKey(()),
    #[prost(message, tag = "21")]
    KeyCount(()),
    #[prost(message, tag = "22")]
    Keys(()),
}

#[derive(Clone, PartialEq, Message)]
pub struct InitQuote {
    #[prost(bool, tag = "3")]
    pub wants_key_id: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct GetQuote {
    #[prost(bytes = "vec", tag = "1")]
    pub report: Vec<u8>,
    #[prost(bytes = "vec", tag = "3")]
    pub quoting_enclave_report: Vec<u8>,
    #[prost(uint32, tag = "4")]
    pub buffer_size: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Response {
    #[prost(oneof = "Answer", tags = "15, 16, 17, 19, 21, 22")]
    pub answer: Option<Answer>,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum Answer {
    #[prost(message, tag = "15")]
    InitQuote(Target),
    #[prost(message, tag = "16")]
    QuoteSize(Number),
    #[prost(message, tag = "17")]
    Quote(Bytes),
    #[prost(message, tag = "19")]
    SelectKey(Bytes),
    #[prost(message, tag = "21")]
    KeyCount(Number),
    #[prost(message, tag = "22")]
    Keys(Bytes),
}

#[derive(Clone, PartialEq, Message)]
pub struct Target {
    #[prost(uint32, required, tag = "1")]
    pub error: u32,
    #[prost(bytes = "vec", optional, tag = "2")]
    pub target_info: Option<Vec<u8>>,
    #[prost(uint64, optional, tag = "3")]
    pub key_id_size: Option<u64>,
    #[prost(bytes = "vec", optional, tag = "4")]
    pub key_id: Option<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Number {
    #[prost(uint32, required, tag = "1")]
    pub error: u32,
    #[prost(uint32, optional, tag = "2")]
    pub value: Option<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Bytes {
    #[prost(uint32, required, tag = "1")]
    pub error: u32,
    #[prost(bytes = "vec", optional, tag = "2")]
    pub value: Option<Vec<u8>>,
}
