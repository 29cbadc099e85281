"""Each view reads through the cache in a usual way, and none deletes anything from it."""

from django.core.cache import cache
from django.db import transaction
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_POST

from lookaside.django import cache_page

from .models import Author, Comment, Post

HOUR = 3600


def cached_post(post_id: int) -> Post:
    post: Post = cache.get_or_set(
        f"post:{post_id}", lambda: get_object_or_404(Post, id=post_id), HOUR
    )
    return post


def cached_byline(post_id: int) -> str:
    def load() -> str:
        post = get_object_or_404(Post.objects.select_related("author"), id=post_id)
        return f"{post.title}, by {post.author.name}"

    return str(cache.get_or_set(f"byline:{post_id}", load, HOUR))


def row(request: HttpRequest, post_id: int) -> HttpResponse:
    return JsonResponse({"title": cached_post(post_id).title})


def titles(request: HttpRequest, author_id: int) -> HttpResponse:
    key = f"titles:{author_id}"
    if (posts := cache.get(key)) is None:
        posts = Post.objects.filter(author_id=author_id).order_by("id")
        cache.set(key, posts, HOUR)
    return JsonResponse({"titles": [post.title for post in posts]})


def count(request: HttpRequest, post_id: int) -> HttpResponse:
    comments = Comment.objects.filter(post_id=post_id)
    return JsonResponse({"comments": cache.get_or_set(f"count:{post_id}", comments.count, HOUR)})


def join(request: HttpRequest, post_id: int) -> HttpResponse:
    return JsonResponse({"byline": cached_byline(post_id)})


def fragment(request: HttpRequest, post_id: int) -> HttpResponse:
    return render(request, "blog/comments.html", {"post": cached_post(post_id)})


@cache_page(HOUR)
def page(request: HttpRequest, post_id: int) -> HttpResponse:
    """It is made of cached parts only, and depends on whatever they do."""
    context = {"post": cached_post(post_id), "byline": cached_byline(post_id)}
    return render(request, "blog/post.html", context)


@require_POST
def publish(request: HttpRequest) -> HttpResponse:
    with transaction.atomic():
        author, _ = Author.objects.get_or_create(name=request.POST["author"])
        post = Post.objects.create(author=author, title=request.POST["title"])
    return redirect(page, post.pk)


@require_POST
def retitle(request: HttpRequest, post_id: int) -> HttpResponse:
    Post.objects.filter(id=post_id).update(title=request.POST["title"])
    return redirect(page, post_id)


@require_POST
def comment(request: HttpRequest, post_id: int) -> HttpResponse:
    with transaction.atomic():
        Comment.objects.create(post=get_object_or_404(Post, id=post_id), text=request.POST["text"])
    return redirect(page, post_id)
