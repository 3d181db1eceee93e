"""A model-written phrase for each class of the text sets, in the order of their class indices."""

_ARXIV = """artificial intelligence; hardware architecture; computational complexity; computational
engineering, finance and science; computational geometry; natural language processing; cryptography
and security; computer vision; computers and society; databases; distributed and parallel computing;
digital libraries; discrete mathematics; data structures and algorithms; emerging technologies;
formal languages and automata; computer graphics; game theory; human-computer interaction;
information retrieval; information theory; machine learning; logic in computer science; multiagent
systems; multimedia; mathematical software; neural and evolutionary computing; computer networks;
other computer science; operating systems; performance evaluation; programming languages; robotics;
symbolic computation; sound and audio; software engineering; social and information networks"""

DESCRIPTIONS = {
    "tickets": [
        "When will my new card arrive?",
        "I want to change my PIN.",
        "My card payment was declined.",
        "What is the exchange rate?",
        "My transfer failed.",
        "My card was lost or stolen.",
        "I want a refund.",
        "My top-up failed.",
    ],
    "Yelp": ["A negative review: it was terrible.", "A positive review: it was great."],
    "BABE": ["A biased, opinionated sentence.", "A neutral, factual sentence."],
    "arXiv": [f"A paper on {' '.join(topic.split())}." for topic in _ARXIV.split(";")],
    "manifesto": [
        "Economic policy: taxes, spending, jobs and industry.",
        "A general remark that is about neither economic nor social policy.",
        "Social policy: crime, immigration, rights and morality.",
    ],
    "issues": [
        "A bug: something fails or gives a wrong result.",
        "A request for a feature, an improvement, documentation or a cleanup.",
    ],
    "TREC": [
        "What does this abbreviation stand for?",
        "A question that asks for a definition, a description or a reason.",
        "A question that asks for a thing, such as an animal, a food or a product.",
        "A question that asks who a person or a group is.",
        "A question that asks where a place is.",
        "A question that asks for a number or a date.",
    ],
    "Polarity": ["A negative review of a bad film.", "A positive review of a good film."],
}
