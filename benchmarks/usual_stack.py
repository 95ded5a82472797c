"""What a user would write instead: plain, untuned loops on timm, torchvision and segmentation-models-pytorch.

    python benchmarks/usual_stack.py flowers|camvid|lsp|dogs FOLDER [--seed N] [--dinov2]

It fine-tunes all of a ResNet-18 in fp32. `--dinov2` puts Treadle's default backbone in its place, frozen, and changes
nothing else. The last line printed is the test score, as JSON. docs/speed.md says how each FOLDER is laid out.
"""

import argparse
import json
import random
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

RESNET = "resnet18.a1_in1k"
TO_INPUT = v2.Compose(
    [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
)


class Lazy(Dataset):
    def __init__(self, read, records):
        self.read = read
        self.records = records

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        return self.read(*self.records[index])


class FrozenDinov2(nn.Module):
    """Gives the class token, or the map of the patch tokens. Images are resized to whole patches."""

    def __init__(self, as_map=False):
        super().__init__()
        self.vit = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, dynamic_img_size=True)
        self.vit.requires_grad_(False)
        self.as_map = as_map

    def forward(self, images):
        grid = [side // 16 if self.as_map else round(side / 14) for side in images.shape[2:]]
        tokens = self.vit.forward_features(functional.interpolate(images, [14 * n for n in grid], mode="bilinear"))
        return tokens[:, 1:].transpose(1, 2).unflatten(2, grid) if self.as_map else tokens[:, 0]


def rgb(path):
    return Image.open(path).convert("RGB")


def train(model, batches, loss_of, epochs, lr, test, test_each_epoch=False):
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, epochs * len(batches), pct_start=0.15)
    for epoch in range(epochs):
        model.train()
        for inputs, targets in batches:
            optimizer.zero_grad()
            loss = loss_of(inputs, targets)
            loss.backward()
            optimizer.step()
            scheduler.step()
        if test_each_epoch or epoch == epochs - 1:
            model.eval()
            with torch.no_grad():
                print(json.dumps(test()), flush=True)


def flowers(root, dinov2):
    classes = sorted(folder.name for folder in (root / "train").iterdir())

    def photos(split, *steps):
        transform = v2.Compose([*steps, TO_INPUT])
        files = sorted((root / split).glob("*/*"))
        return Lazy(lambda file: (transform(rgb(file)), classes.index(file.parent.name)), [(file,) for file in files])

    if dinov2:
        model = nn.Sequential(FrozenDinov2(), nn.Linear(384, len(classes)))
    else:
        model = timm.create_model(RESNET, pretrained=True, num_classes=len(classes))

    def test():
        batches = DataLoader(photos("test", v2.Resize(176), v2.CenterCrop(160)), 32)
        return {"accuracy": torch.cat([model(x).argmax(1) == y for x, y in batches]).float().mean().item()}

    augment = v2.RandomResizedCrop(160, scale=(0.35, 1)), v2.RandomHorizontalFlip(), v2.ColorJitter(0.2, 0.2, 0.2)
    batches = DataLoader(photos("train", *augment), 32, shuffle=True)
    train(model, batches, lambda x, y: functional.cross_entropy(model(x), y), 4, 1e-3, test, test_each_epoch=True)


def camvid(root, dinov2):
    import segmentation_models_pytorch as smp

    classes = void = 11

    def frames(split, *steps):
        transform = v2.Compose([*steps, TO_INPUT])

        def read(file):
            mask = np.array(Image.open(root / f"{split}annot" / file.name))
            image, mask = transform(rgb(file), tv_tensors.Mask(mask))
            return image, mask.long()

        return Lazy(read, [(file,) for file in sorted((root / split).iterdir())])

    if dinov2:
        decoder = [*doubling(384, 96), *doubling(96, 64), nn.Conv2d(64, classes, 1)]
        model = nn.Sequential(FrozenDinov2(as_map=True), *decoder, nn.UpsamplingBilinear2d(scale_factor=4))
    else:
        model = smp.FPN(f"tu-{RESNET}", classes=classes, decoder_pyramid_channels=96, decoder_segmentation_channels=64)

    def test():
        confusion = np.zeros((classes, classes))
        for images, masks in DataLoader(frames("test"), 2):
            height = images.shape[2]
            predicted = model(functional.pad(images, (0, 0, 0, -height % 32))).argmax(1)[:, :height]
            np.add.at(confusion, (masks[masks != void].numpy(), predicted[masks != void].numpy()), 1)
        overlap = confusion.diagonal()
        return {"miou": np.mean(overlap / (confusion.sum(0) + confusion.sum(1) - overlap))}

    augment = v2.RandomResize(288, 540), v2.RandomCrop(256), v2.RandomHorizontalFlip(), v2.ColorJitter(0.2, 0.2, 0.2)
    batches = DataLoader(frames("train", *augment), 8, shuffle=True, drop_last=True)
    train(model, batches, lambda x, y: functional.cross_entropy(model(x), y, ignore_index=void), 15, 1e-3, test)


def doubling(in_channels, out_channels):
    upsample = nn.ConvTranspose2d(in_channels, out_channels, 4, stride=2, padding=1, bias=False)
    return [upsample, nn.BatchNorm2d(out_channels), nn.ReLU()]


def lsp(root, dinov2):
    import cv2

    side, stride, sigma = 128, 4, 1.5
    mirrored_order = [5, 4, 3, 2, 1, 0, 11, 10, 9, 8, 7, 6, 12, 13]
    right_hip, left_shoulder = 2, 9

    def people(split):
        def read(name, keypoints):
            image = np.array(rgb(root / "images" / name))
            joints = np.reshape(keypoints, (-1, 3))[:, :2].astype(float)
            height, width, _ = image.shape
            degrees, scale = 0, side / max(height, width)
            if split == "train":
                degrees, scale = random.uniform(-30, 30), scale * random.uniform(0.8, 1.2)
                if random.random() < 0.5:
                    image = np.ascontiguousarray(image[:, ::-1])
                    joints[:, 0] = width - 1 - joints[:, 0]
                    joints = joints[mirrored_order]
            matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, scale)
            matrix[:, 2] += (side - width) / 2, (side - height) / 2
            moved = cv2.transform(joints[None], matrix)[0]
            return TO_INPUT(cv2.warpAffine(image, matrix, (side, side))), torch.from_numpy(moved).float()

        labels = json.loads((root / "derived_coco" / f"{split}.json").read_text())
        file_names = {image["id"]: image["file_name"] for image in labels["images"]}
        return Lazy(read, [(file_names[person["image_id"]], person["keypoints"]) for person in labels["annotations"]])

    if dinov2:
        layers = [FrozenDinov2(as_map=True), *doubling(384, 128)]
    else:
        backbone = timm.create_model(RESNET, pretrained=True, num_classes=0, global_pool="")
        layers = [backbone, *doubling(512, 128), *doubling(128, 128)]
    last = nn.Conv2d(128, len(mirrored_order), 1)
    nn.init.normal_(last.weight, std=1e-3)
    nn.init.zeros_(last.bias)
    model = nn.Sequential(*layers, *doubling(128, 128), last)
    cells = torch.arange(side // stride)

    def loss_of(images, joints):
        across, down = (-((cells - joints[..., None] / stride) ** 2) / (2 * sigma**2)).exp().unbind(2)
        return functional.mse_loss(model(images), torch.einsum("njy,njx->njyx", down, across))

    def test():
        is_correct = []
        for images, joints in DataLoader(people("test"), 50):
            rows, columns = torch.unravel_index(model(images).flatten(2).argmax(2), (len(cells), len(cells)))
            distances = (torch.stack([columns, rows], 2) * stride - joints).norm(dim=2)
            torsos = (joints[:, left_shoulder] - joints[:, right_hip]).norm(dim=1)
            is_correct.append(distances <= 0.2 * torsos[:, None])
        return {"pck": torch.cat(is_correct).float().mean().item()}

    train(model, DataLoader(people("train"), 16, shuffle=True), loss_of, 8, 2e-3, test)


class IdentityBatches:
    """Batches of 8 identities with 4 photos each."""

    def __init__(self, identities):
        self.count = len(identities) // 32
        self.photos = defaultdict(list)
        for index, identity in enumerate(identities):
            self.photos[identity].append(index)

    def __len__(self):
        return self.count

    def __iter__(self):
        for _ in range(self.count):
            batch = []
            for photos in random.sample(list(self.photos.values()), 8):
                batch += random.sample(photos, 4) if len(photos) >= 4 else random.choices(photos, k=4)
            yield batch


def dogs(root, dinov2):
    def listing(split):
        files = sorted((root / split).glob("*.jpg"))
        identities, cameras = np.array([re.match(r"(\d+)_+c(\d)", file.name).groups() for file in files], int).T
        return files, identities, cameras

    def photos(files, labels, *steps):
        transform = v2.Compose([v2.Resize((128, 128)), *steps])
        return Lazy(lambda file, label: (transform(rgb(file)), label), list(zip(files, labels, strict=True)))

    files, identities, _ = listing("train")
    names, labels = np.unique(identities, return_inverse=True)
    backbone = FrozenDinov2() if dinov2 else timm.create_model(RESNET, pretrained=True, num_classes=0)
    width = 384 if dinov2 else 512
    neck = nn.BatchNorm1d(width)
    classifier = nn.Linear(width, len(names), bias=False)

    def loss_of(images, targets):
        features = backbone(images)
        distances = torch.cdist(features, features)
        is_same = targets[:, None] == targets
        hardest_positive = distances.masked_fill(~is_same, 0).amax(1)
        hardest_negative = distances.masked_fill(is_same, torch.inf).amin(1)
        triplet = (hardest_positive - hardest_negative + 0.3).relu().mean()
        return triplet + functional.cross_entropy(classifier(neck(features)), targets, label_smoothing=0.1)

    def embedded(split):
        files, identities, cameras = listing(split)
        batches = DataLoader(photos(files, identities, TO_INPUT), 32)
        return functional.normalize(torch.cat([neck(backbone(x)) for x, _ in batches])).numpy(), identities, cameras

    def test():
        gallery, gallery_identities, gallery_cameras = embedded("gallery")
        precisions = []
        for query, identity, camera in zip(*embedded("query"), strict=True):
            is_scored = (gallery_identities != identity) | (gallery_cameras != camera)
            order = np.argsort(-gallery[is_scored] @ query)
            ranks = np.flatnonzero(gallery_identities[is_scored][order] == identity) + 1
            precisions.append(np.mean(np.arange(1, len(ranks) + 1) / ranks))
        return {"map": np.mean(precisions)}

    augment = v2.RandomHorizontalFlip(), v2.RandomCrop(128, padding=8), TO_INPUT, v2.RandomErasing()
    batches = DataLoader(photos(files, labels, *augment), batch_sampler=IdentityBatches(labels))
    train(nn.ModuleList([backbone, neck, classifier]), batches, loss_of, 6, 5e-4, test)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (flowers, camvid, lsp, dogs)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dinov2", action="store_true")
    arguments = parser.parse_args()
    random.seed(arguments.seed)
    torch.manual_seed(arguments.seed)
    jobs[arguments.job](arguments.folder, arguments.dinov2)
